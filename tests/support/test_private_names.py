"""No file but support/compat.py uses a private name of a library."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import torch_linreg as tl

PACKAGE = Path(tl.__file__).parent
FILES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "support" / "compat.py"})
# These are documented, for named tuples and by IPython.
PUBLIC = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_repr_html_"}


def private_parts(dotted):
    return {part for part in dotted.split(".") if re.fullmatch(r"_\w*[A-Za-z]\w*(?<!__)", part)}


def defined_in(tree):
    """Return the names of functions, classes, variables, and attributes set on `self`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                names.add(name)
    return names


def foreign_names(tree, ours):
    imported = set()
    used = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                imported.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=0):
                imported.update(f"{module}.{alias.name}" for alias in aliases)
            case ast.Attribute(attr=name):
                used |= private_parts(name)
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                args=[_, ast.Constant(value=name), *_],
            ):
                used |= private_parts(name)
            case ast.Constant(value=str(name)) if "." in name:  # perhaps a module's
                used |= private_parts(name)
    return (used - ours - PUBLIC).union(*map(private_parts, imported))


def classes_in(path):
    if path.stem in ("__init__", "__main__"):
        return []
    name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    members = vars(importlib.import_module(name)).values()
    return [x for x in members if isinstance(x, type) and x.__module__ == name]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", {"_dynamo"}),
        ("from torch.utils import _pytree as pytree", {"_pytree"}),
        ("from torch._C import DispatchKey", {"_C"}),
        ("kernel._cache = x._version", {"_cache", "_version"}),
        ("getattr(x, '_base'), 'torch._dynamo' in modules", {"_base", "_dynamo"}),
        ("self._own = row._replace(x=other._own.__name__)", set()),
    ],
)
def test_the_search_finds_each_way_of_using_one(source, expected):
    tree = ast.parse(source)
    assert foreign_names(tree, defined_in(tree)) == expected


@pytest.mark.slow
def test_none_is_imported_read_or_set():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in FILES}
    ours = set().union(*map(defined_in, trees.values()))
    found = {str(path): foreign_names(tree, ours) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}


def test_none_is_overridden():
    found = []
    for path in FILES:
        written = defined_in(ast.parse(path.read_text("utf-8")))
        for kind in classes_in(path):
            bases = [base for base in kind.__mro__ if not base.__module__.startswith(tl.__name__)]
            for name in set().union(*map(private_parts, written & vars(kind).keys())) - PUBLIC:
                found += [(kind, name) for base in bases if name in vars(base)]
    assert found == []
