"""What an install holds, and what an import loads."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import minigrad as mg

ROOT = Path(__file__).parents[2]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_no_library_but_numpy():
    script = "import sys, numpy; before = set(sys.modules); import minigrad; print(*set(sys.modules) - before)"
    loaded = run(sys.executable, "-c", script).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names - {"numpy"} == {"minigrad"}


def test_importing_leaves_the_transforms_for_their_first_use():
    loaded = run(sys.executable, "-c", "import sys, minigrad; print(*sys.modules)").split()
    assert not {f"minigrad.transforms.{name}" for name in ("checkpoint", "derivatives", "vmap")} & set(loaded)


@pytest.mark.parametrize(
    ("system", "machine", "python", "libc", "expected"),
    [
        ("linux", "x86_64", "3.11", "glibc", ["ml_dtypes>=0.5", "llvmlite>=0.45"]),
        ("linux", "aarch64", "3.14", "glibc", ["ml_dtypes>=0.5", "llvmlite>=0.45"]),
        ("win32", "AMD64", "3.12", "", ["ml_dtypes>=0.5", "llvmlite>=0.45"]),
        ("darwin", "arm64", "3.14", "", ["ml_dtypes>=0.5", "llvmlite>=0.45"]),
        ("darwin", "x86_64", "3.13", "", ["ml_dtypes>=0.5", "llvmlite<0.46,>=0.45"]),
        ("darwin", "x86_64", "3.14", "", ["ml_dtypes>=0.5"]),
        ("linux", "x86_64", "3.12", "musl", []),
    ],
)
def test_beside_numpy_only_what_has_a_wheel_is_required(system, machine, python, libc, expected, monkeypatch):
    given, environment = {}, {"sys_platform": system, "platform_machine": machine, "python_version": python}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "setuptools", SimpleNamespace(setup=given.update))
        patch.setattr(sys, "platform", system)
        patch.setattr("platform.libc_ver", lambda: (libc, ""))
        runpy.run_path(str(ROOT / "setup.py"))
    required = [
        x for x in map(Requirement, given["install_requires"]) if not x.marker or x.marker.evaluate(environment)
    ]
    assert [f"{x.name}{x.specifier}" for x in required] == ["numpy<3,>=2.1", *expected]


def test_the_first_example_of_the_readme_needs_only_numpy():
    hidden = "import sys; sys.modules.update(llvmlite=None, ml_dtypes=None); import minigrad.array_api\n"
    done = subprocess.run([sys.executable, "-c", hidden + EXAMPLE], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("jit cannot generate native code") == 1, done.stderr


# Installs, each into an empty environment. They need a package index.


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in "init", "add .", "-c user.name=test -c user.email=test@example.com commit --message=test":
        run("git", *command.split(), cwd=folder)
    return folder


def new_python(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    install(python := folder / "bin/python", *requirements)
    return python


def install(python, *requirements):
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    """The folder of an sdist, and of the wheel that is made from it."""
    folder = tmp_path_factory.mktemp("built")
    run(new_python(folder / "tools", "build"), "-m", "build", "--outdir", folder, source)
    return folder


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def python(request, source, built, tmp_path_factory):
    [wheel], [sdist] = built.glob("*-py3-none-any.whl"), built.glob("*.tar.gz")
    requirement = {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}[request.param]
    return new_python(tmp_path_factory.mktemp(request.param), requirement)


def evaluate(python, script):
    """Far from the checkout, and with warnings as errors, since jit only warns if it has to run eagerly."""
    return run(python, "-I", "-W", "error", "-c", script, cwd=python.parent)


@pytest.mark.large
def test_an_install_runs_the_first_example_of_the_readme(python):
    assert "accuracy" in evaluate(python, EXAMPLE)


@pytest.mark.large
def test_an_install_holds_the_whole_package_and_no_more(python, source):
    script = "from importlib import metadata; print(metadata.version('minigrad'), *metadata.files('minigrad'))"
    version, *files = evaluate(python, script).split()
    expected = run("git", "ls-files", "minigrad", cwd=source).split()
    assert version == mg.__version__ and "minigrad/py.typed" in expected
    assert sorted(name for name in files if ".dist-info/" not in name) == sorted(expected)


@pytest.mark.large
@pytest.mark.parametrize(
    ("use", "advice"),
    [
        ("mg.Graph.trace(mg.sin, mg.ones(1)).to_onnx('graph.onnx')", "pip install onnx"),
        ("mg.testing.strategies", "pip install hypothesis"),
        ("mg.ones(1, device='cuda')", "pip install 'cupy-cuda12x"),
        ("os.environ.update(PMI_SIZE='2', PMI_RANK='0'); mg.distributed.all_reduce(1)", "pip install mpi4py"),
    ],
)
def test_a_missing_extra_says_what_to_install(python, use, advice):
    with pytest.raises(AssertionError, match=advice):
        evaluate(python, f"import os, minigrad as mg; {use}")


@pytest.mark.large
def test_mypy_finds_the_types_in_an_install(built, tmp_path):
    python = new_python(tmp_path, *built.glob("*.whl"), "mypy")
    assert "Success" in run(
        python, "-m", "mypy", "--strict", shutil.copy(ROOT / "tests/typed_script.py", tmp_path), cwd=tmp_path
    )
