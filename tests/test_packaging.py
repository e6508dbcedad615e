"""What an install holds, and what an import loads."""

import subprocess
import sys
from importlib import metadata, resources

from packaging.requirements import Requirement

import minigrad as mg


def test_importing_loads_no_library_but_numpy():
    script = "import sys, numpy; before = set(sys.modules); import minigrad; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names - {"numpy"} == {"minigrad"}


def test_all_but_four_dependencies_are_extras():
    required = {each.name for each in map(Requirement, metadata.requires("minigrad")) if each.marker is None}
    assert {name.replace("-", "_") for name in required} == {"numpy", "ml_dtypes", "safetensors", "llvmlite"}


def test_the_package_is_versioned_and_typed():
    assert metadata.version("minigrad") == mg.__version__
    assert (resources.files("minigrad") / "py.typed").is_file()
