"""Writes a release's pickles into a new folder: `python write.py RELEASE`, with that installed."""

import pathlib
import pickle
import sys

import stored

if __name__ == "__main__":
    folder = pathlib.Path(__file__).with_name(sys.argv[1])
    folder.mkdir()
    for make in (stored.sines, stored.others, stored.public_names, stored.pytorch):
        (folder / f"{make.__name__}.pickle").write_bytes(pickle.dumps(make(), 4))
