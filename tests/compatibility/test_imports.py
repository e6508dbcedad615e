"""The import graph. `lint-imports` checks the layers; this checks what lies within them."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import minigrad as mg

ROOT = Path(mg.__file__).parent
SOURCES = {
    ".".join(["minigrad", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_by(module):
    """Also inside functions, and under `TYPE_CHECKING`."""
    package = module if SOURCES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(SOURCES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in SOURCES else base for alias in node.names)


def test_there_is_no_cycle():
    graph = {module: set(imported_by(module)) & SOURCES.keys() for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_one_module_relies_on_the_internals_of_cpython():
    words = "getrefcount", "_getframe", "_current_frames", "pythonapi", "__basicsize__"
    users = [module for module, path in SOURCES.items() if any(word in path.read_text("utf-8") for word in words)]
    assert users == ["minigrad.core.cpython"]


def test_no_folder_has_the_name_of_a_public_function():
    functions = {name for name in mg.__all__ if callable(getattr(mg, name))}
    assert not functions & {path.parent.name for path in SOURCES.values()}
