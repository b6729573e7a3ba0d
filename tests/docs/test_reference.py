"""Keeps the tables of docs/reference.md in step with the signatures."""

import ast
import dataclasses
import inspect
import pathlib
import re

import pytest

import jaxcb
from jaxcb._tracing.declaration import Options

TEXT = (pathlib.Path(__file__).parents[2] / "docs" / "reference.md").read_text()
INTRODUCTION, *SECTIONS = re.split(r"^## ", TEXT, flags=re.M)
FUNCTIONS = {
    name: getattr(jaxcb.BufferCallback, name)
    for name in dir(jaxcb.BufferCallback)
    if not name.startswith("_")
} | {
    name: getattr(jaxcb, name) for name in jaxcb.__all__ if name.endswith(("_callback", "memoize"))
}


def defaults_in_table(name):
    (section,) = (section for section in SECTIONS if section.startswith(f"`{name}`\n"))
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", section, re.M)
    assert all("](" in meaning for _, _, meaning in rows), "Each row needs a link."
    return {
        parameter: inspect.Parameter.empty if text == "Required" else ast.literal_eval(text[1:-1])
        for parameter, text, _ in rows
    }


def test_every_public_name_is_listed():
    assert sorted(re.findall(r"^\| `(\w+)` \|", INTRODUCTION, re.M)) == sorted(jaxcb.__all__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_is_listed_with_its_default(name):
    listed = defaults_in_table(name)
    if name == "buffer_callback":
        options = {option: listed.pop(option) for option in Options.__annotations__}
        given, omitted = (jaxcb.buffer_callback(abs, **o)._declaration for o in (options, {}))
        for field in dataclasses.fields(given):
            if field.name not in ("options", "described", "parameters"):
                assert getattr(given, field.name) == getattr(omitted, field.name)
    assert listed == {
        parameter.name: parameter.default
        for parameter in inspect.signature(FUNCTIONS[name]).parameters.values()
        if parameter.name != "self" and "VAR" not in parameter.kind.name
    }
