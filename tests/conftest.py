import gc
import sys
import tracemalloc
from collections import defaultdict
from contextlib import contextmanager

import peers
import pytest
import stand_in
from hypothesis import HealthCheck, settings

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--without-llvmlite", action="store_true", help="have jit run its graphs in NumPy")
    parser.addoption("--gpu", action="store_true", help="use a real GPU in place of the stand-in for CuPy")


def pytest_configure(config):
    config.addinivalue_line("markers", "native: needs llvmlite")
    if config.getoption("--without-llvmlite"):
        sys.modules["llvmlite"] = None
        import minigrad as mg

        with pytest.warns(mg.JitWarning, match="in NumPy"):  # once only, or the first test would fail
            mg.jit(lambda x: x + 1)(mg.ones(1))


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and item.config.getoption("--without-llvmlite"):
        pytest.skip("needs llvmlite")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector from walking over PyTorch and all the collected tests, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def skipping_without_peers():
    """For what imports PyTorch or JAX on its own, as a benchmark or a page of the manual does."""
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        if (name := getattr(error.__cause__ or error, "name", None)) not in peers.PARTS:
            raise
        pytest.skip(f"needs {name}", allow_module_level=True)


class Module(pytest.Module):
    def collect(self):
        with skipping_without_peers():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_without_peers():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A `sampled` test keeps diagonals of its grid of parameters. They meet every value if another axis has `n`."""
    places = defaultdict(dict)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            diagonal = 0
            for names in [each.args[0] for each in item.iter_markers("parametrize")]:
                names = (names,) if isinstance(names, str) else tuple(names)
                axis, row = places[item.function, names], tuple(id(item.callspec.params[name]) for name in names)
                diagonal += axis.setdefault(row, len(axis))
            if diagonal % marker.args[0]:
                item.add_marker(pytest.mark.large)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Compiled code is neither taken from the user's cache nor left in it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIGRAD_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        yield


@pytest.fixture
def stand_in_cupy(monkeypatch):
    """Installs the stand-in as `cupy`, and gives its state."""
    from minigrad.core.devices import DEVICE_ARRAYS

    for name, module in stand_in.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    yield stand_in.state
    DEVICE_ARRAYS.discard(stand_in.StandIn)


@pytest.fixture
def gpu(request):
    """The name of a GPU: with `--gpu` a real one, and else the stand-in's second, which is not its current one."""
    import minigrad as mg

    if not request.config.getoption("--gpu"):
        request.getfixturevalue("stand_in_cupy")
        return "cuda:1"
    try:
        return mg.zeros(1, device="cuda").device
    except RuntimeError as error:
        pytest.skip(str(error))


@pytest.fixture
def allocated():
    """A function that runs `work()` and gives the bytes it allocated in all, freed or not. Steadier than a clock."""

    def measure(work):
        total = held = 0

        def count(*event):
            nonlocal total, held
            now, peak = tracemalloc.get_traced_memory()
            if peak - held > 4096:  # arrays, not Python's small objects
                total += peak - held
            held = now
            tracemalloc.reset_peak()

        tracemalloc.start()
        sys.setprofile(count)
        try:
            work()
        finally:
            sys.setprofile(None)
            tracemalloc.stop()
        return total

    return measure
