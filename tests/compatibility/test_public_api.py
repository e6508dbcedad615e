"""The public names and signatures are kept for good. To accept an addition, run this file."""

import inspect
from pathlib import Path

import numpy as np

import minigrad as mg
import minigrad.testing.strategies

PINNED = Path(__file__).parents[1] / "samples/public-api.txt"
PLAIN = type(None) | bool | int | float | str | tuple
HIDDEN = ("_Instead", "Lacking")  # PyTorch's spellings, which exist only to raise


def shown(default):
    """In words that do not depend on the version of Python or NumPy."""
    if isinstance(default, PLAIN):
        return repr(default)
    return default.name if isinstance(default, np.dtype) else getattr(default, "__name__", "...")


class Verbatim(str):
    __repr__ = str.__str__


def signature(function):
    if not inspect.isfunction(function):
        return ""
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else Verbatim(shown(each.default))
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def is_ours(kind):
    return kind.__module__.startswith("minigrad")


def describe_class(path, kind, public):
    """A member that comes from a public base is listed only there."""
    bases = [base for base in kind.__mro__[1:] if base in public or base.__module__ == "builtins"]
    parent = "" if bases[0] is object else f" < {bases[0].__name__}"
    yield f"{path}{signature(kind.__init__) if kind in public else ''}{parent}"
    members = {}
    for owner in reversed([each for each in kind.__mro__ if is_ours(each) and each not in bases]):
        if not any(issubclass(base, owner) for base in bases):
            members |= dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
    for name, member in members.items():
        if not name.startswith("_") and type(member).__name__ not in HIDDEN:
            yield f"{path}.{name}{signature(getattr(member, '__func__', member))}"


def exported_by(module):
    for name in module.__all__:
        item = getattr(module, name)
        yield from exported_by(item) if inspect.ismodule(item) else [(f"{module.__name__}.{name}", item)]


def results():
    """Objects that users are handed, whose classes have no public name."""
    x, graph = mg.ones(1, requires_grad=True), mg.Graph.trace(mg.sin, mg.ones(1), input_names=["x"])
    layer, run = mg.nn.Linear(1, 1), graph.start()
    run.feed("x", np.ones(1, np.float32))
    run.wait()
    with mg.profile() as profile:
        mg.sin(x)
    return {
        "Graph.bind()": graph.bind(),
        "Graph.start()": run,
        "jit(graph)": mg.jit(graph),
        "gradcheck()": mg.gradcheck(mg.sin, x),
        "summary()": mg.summary(layer),
        "profile()": profile,
        "profile().forward[op]": next(iter(profile.forward.values())),
        "Tensor.register_hook()": x.register_hook(print),
        "Tensor.qparams": mg.ones(1).astype(mg.qint8(1.0)).qparams,
        "nn.Module.register_forward_hook()": layer.register_forward_hook(print),
        "nn.Module.load_state_dict()": layer.load_state_dict(layer.state_dict()),
    }


def functions():
    """Those of modules. A new one need not be pinned, since the test of the reference already shows it."""
    lines = [path + signature(item) for path, item in exported_by(mg) if inspect.isfunction(item)]
    return {line.removeprefix("minigrad.") for line in lines}


def surface():
    exported = dict([*exported_by(mg), *exported_by(minigrad.testing.strategies)])
    public = {item for item in exported.values() if inspect.isclass(item) and is_ours(item)}
    lines = set()
    for path, item in exported.items():
        is_class = inspect.isclass(item) and item in public
        lines.update(describe_class(path, item, public) if is_class else [path + signature(item)])
    for call, result in results().items():
        lines.update(describe_class(f"minigrad.{call}", type(result), public))
        lines.update(f"minigrad.{call}.{name}" for name in getattr(result, "__dict__", ()) if name[0] != "_")
    return {line.removeprefix("minigrad.") for line in lines}


def test_the_public_names_and_signatures_are_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), surface()
    gone, new = pinned - found, found - pinned - functions()
    changes = sorted([f"{line}  (gone)" for line in gone] + [f"{line}  (new)" for line in new])
    advice = (
        "Programs rely on what is gone, so put it back, unless it has only gained an optional argument. "
        "To keep what is new for good, run this test's file with Python and commit the result; else make it private."
    )
    assert not changes, "\n".join([*changes, advice])


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(surface())))
