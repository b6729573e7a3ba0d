"""A number for a description that is the same in every process."""

from __future__ import annotations

import hashlib
import re


def fingerprint(description: object) -> int:
    """Has 56 bits. It comes from the `repr`, less any address in that."""
    text = re.sub(r"0x[0-9a-f]+", "", repr(description))
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:7])
