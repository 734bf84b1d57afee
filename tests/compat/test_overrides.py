"""A private method that its library renames is no longer called, and nothing else would show it."""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import scl_hf.compat

PACKAGE = Path(scl_hf.__file__).parent
# Private by their spelling, but the documented way to write a model, a callback or an lm-eval model.
EXTENSION_POINTS = {"_init_weights"}


def private_members(kind):
    return [name for name in vars(kind) if name.startswith("_") and not name.startswith(("__", "_abc_"))]


def foreign_bases(kind):
    return [base for base in kind.__mro__[1:-1] if not base.__module__.startswith(("scl_hf", "typing", "abc"))]


def classes(package):
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not found.name.endswith("__main__"):
            members = inspect.getmembers(importlib.import_module(found.name), inspect.isclass)
            yield from (kind for _, kind in members if kind.__module__ == found.name and not issubclass(kind, tuple))


def test_each_overridden_private_name_exists_upstream():
    overrides = [
        (kind, name) for kind in classes(scl_hf.compat) if foreign_bases(kind) for name in private_members(kind)
    ]
    assert len(overrides) >= 10
    assert not [(kind, name) for kind, name in overrides if not any(hasattr(b, name) for b in foreign_bases(kind))]


@pytest.mark.slow
def test_no_private_method_is_overridden_outside_compat():
    found = [
        f"{kind.__module__}.{kind.__name__}.{name}"
        for kind in classes(scl_hf)
        for name in set(private_members(kind)) - EXTENSION_POINTS
        if inspect.isfunction(vars(kind)[name]) and any(hasattr(base, name) for base in foreign_bases(kind))
        if not kind.__module__.startswith("scl_hf.compat")
    ]
    assert not found


def _is_patch(node):
    if isinstance(node, ast.Attribute):
        return node.attr == "__class__" and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.Import | ast.ImportFrom) and "unittest" in ast.unparse(node)


@pytest.mark.slow
def test_the_package_neither_mocks_nor_reassigns_a_class():
    files = PACKAGE.rglob("*.py")
    assert not [(path.name, x.lineno) for path in files for x in ast.walk(ast.parse(path.read_text())) if _is_patch(x)]
