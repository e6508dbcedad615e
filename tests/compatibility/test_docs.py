"""The manual's examples run, what it points to exists, and everything public is documented."""

import ast
import doctest
import inspect
import re
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest
from peers import torch

import minigrad as mg
import minigrad.nn.functional as F
import minigrad.testing.strategies
from docs import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def exported_by(module):
    for name in module.__all__:
        yield f"{module.__name__}.{name}", (item := getattr(module, name))
        if inspect.ismodule(item):
            yield from exported_by(item)


PUBLIC = dict([*exported_by(mg), *exported_by(minigrad.testing.strategies)])


def docstrings_with_examples():
    """From the source, because doctest's finder skips the members of a class that claims a public path."""
    for path in sorted(ROOT.glob("minigrad/**/*.py")):
        source = path.read_text("utf-8")
        for node in ast.walk(ast.parse(source)) if ">>>" in source else ():
            documentable = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if documentable and ">>>" in (text := ast.get_docstring(node) or ""):
                yield pytest.param(text, path, node.body[0].lineno - 1, id=f"{path.stem}.{getattr(node, 'name', '')}")


DOCSTRINGS = list(docstrings_with_examples())


def check_session(text, path, line, namespace):
    session = doctest.DocTestParser().get_doctest(text, {}, path.name, str(path), line)
    session.globs = namespace  # itself, where doctest would take a copy
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(session, out=report.append, clear_globs=False).failed, "".join(report)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    assert blocks or page.name != "README.md"
    for block in blocks:
        code, line = textwrap.dedent(block[1]), text.count("\n", 0, block.start(1))
        if "import torch" in code:
            pytest.importorskip("torch")
        if re.search("^>>>", code, re.MULTILINE):
            check_session(code, page, line, namespace)
        else:
            exec(compile("\n" * line + code, page, "exec"), namespace)  # tracebacks give the page's line numbers


@pytest.mark.parametrize(("text", "path", "line"), DOCSTRINGS)
def test_docstrings(text, path, line):
    check_session(text, path, line, {"__name__": "__main__", "mg": mg, "nn": mg.nn, "F": F, "np": np})


def test_the_examples_of_public_names_are_all_found():
    shown = {doc for item in PUBLIC.values() if ">>>" in (doc := inspect.getdoc(item) or "") and callable(item)}
    assert inspect.getdoc(mg.Tensor) in shown
    assert shown <= {case.values[0] for case in DOCSTRINGS}


def test_every_public_name_has_a_sentence():
    entries = {f"{module.__name__}.{x.name}": x for module, section, _ in reference.sections() for x in section}
    entries |= {f"{path}.{member.name}": member for path, x in entries.items() for member in x.members}
    assert {"minigrad.Tensor.add_", "minigrad.stats.norm.pdf", "minigrad.nn.Linear"} <= entries.keys()
    assert [path for path, x in entries.items() if not reference.summary(x.doc).endswith(".")] == []
    assert all(module.__doc__ for module in reference.MODULES)


def read(path):
    return (ROOT / path).read_text("utf-8")


def test_the_reference_is_current():
    assert read("docs/reference.md").splitlines() == reference.page().splitlines(), "run `make reference`"


def test_the_reference_has_every_public_name():
    sections = dict(re.findall(r"^## `(.+?)`$(.*?)(?=^## |\Z)", read("docs/reference.md"), re.M | re.S))
    for path, item in PUBLIC.items():
        owner, _, name = path.rpartition(".")
        if inspect.ismodule(item):
            assert item.__name__ in sections
        else:
            assert re.search(rf"(^- |[:,] )`{name}[(`]", sections[owner], re.MULTILINE), path


def test_the_readme_lists_every_page_and_example():
    files = [*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    listed = re.findall(r"^\| \[.+?\]\((.+?)\)", read("README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(path.relative_to(ROOT).as_posix() for path in files)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", read(page), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", prose(page))):
        target = page.parent / file if file else page
        assert target.is_file()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_no_message_says_to_install_another_projects_package():
    sources = [*ROOT.glob("minigrad/**/*.py"), *ROOT.glob("examples/*.py")]
    assert not [path for path in sources if re.search(r"pip install \W?minigrad", read(path))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_paths_are_real(page):
    code = "\n".join(re.findall(r"```sh\n(.*?)```", read(page), re.DOTALL) + re.findall("`([^`]+)`", prose(page)))
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    assert set(re.findall(r"^make ([a-z-]+)", code, re.M)) <= set(re.findall(r"^([a-z-]+):", read("Makefile"), re.M))
    assert set(re.findall(r"\.\[(\w+)\]", code)) <= set(extras)
    assert not re.search(r"pip install \W?minigrad", code), "that name is another project's"
    for module in re.findall(r"python -m (benchmarks[\w.]*)", code):
        assert any((ROOT / (module.replace(".", "/") + end)).is_file() for end in (".py", "/__main__.py")), module
    folders = ["examples", "benchmarks", "tests", "minigrad", *[each.name for each in ROOT.glob("minigrad/[a-z]*/")]]
    for path in re.findall(rf"(?<![\w/])(?:{'|'.join(folders)})/[\w./-]*", code):
        assert (ROOT / path).exists() or (ROOT / "minigrad" / path).exists(), path


def test_the_architecture_has_the_layers_that_are_enforced():
    enforced = tomllib.loads(read("pyproject.toml"))["tool"]["importlinter"]["contracts"][0]["layers"]
    table = read("docs/architecture.md").partition("## Layers")[2].partition("\n## ")[0]
    layers = [layer for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for layer in cell.split("; then")]
    assert [" | ".join(re.findall(r"`(\w+)`", layer)) for layer in layers] == enforced[::-1]


def evaluated(code, library):
    """As nested lists. `torch` stands for the library, so that a program for PyTorch can be tried on ours."""
    data = {"x": [[1.0, 5.0, 2.0, 8.0], [7.0, 3.0, 4.0, 6.5]], "v": [4.0, 1, 9, 2, 7, 6]}
    tensors = {name: library.tensor(values) for name, values in data.items()}
    return plain(eval(code, {"torch": library, "mg": mg, "F": F, "np": np} | tensors))


def plain(result):
    result = result.tolist() if hasattr(result, "tolist") else result
    return [plain(part) for part in result] if isinstance(result, tuple | list) else round(result, 4)


def spellings(start, end):
    tables = read("docs/pytorch.md").partition(start)[2].partition(end)[0]
    pairs = re.findall(r"^\| `([^`]+)` \|(?:.*\|)? `([^`]+)` \|$", tables, re.MULTILINE)
    assert len(pairs) == tables.count("\n| `") > 0
    return pairs


def test_what_replaces_a_spelling_of_pytorch_gives_the_same():
    for theirs, ours in spellings("## Calls that mean something else", "## What works as it is"):
        assert evaluated(ours, mg) == evaluated(theirs, torch), ours


def test_the_spellings_of_pytorch_that_are_said_to_raise_do():
    for theirs, _ in spellings("These raise", "## What works as it is"):
        with pytest.raises((TypeError, ValueError)):
            evaluated(theirs, mg)
