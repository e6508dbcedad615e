"""Whose function is it? Its arrays usually tell. NumPy's do not, so then the function is watched as it runs."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ...core import pytree
from ...core.devices import CPU
from ...tensors.tensor import Tensor
from .base import Exploration, Framework, is_inexact, is_numpy, package_of
from .jax import Jax
from .native import Minigrad
from .pytorch import Torch

_ADAPTERS: dict[str, Callable[[], Framework]] = {"torch": Torch, "jax": Jax}
_WITH_VJP = "mg.gradcheck(fn, x, vjp=lambda grad, x: {})"
# The libraries that have gradient rules of their own, with the call that checks those.
_CALLS = {
    "torch": "mg.gradcheck(fn, torch.tensor(x))",
    "jax": "mg.gradcheck(fn, jax.numpy.asarray(x))",
    "autograd": _WITH_VJP.format("autograd.make_vjp(fn)(x)[0](grad)"),
    **dict.fromkeys(["tensorflow", "mlx", "paddle", "mindspore", "tinygrad", "mygrad"], _WITH_VJP.format("...")),
}


# Where their rules are applied, if not all over. Elsewhere, as in `jax.tree.map`, our tensors are harmless guests.
_RULES = {"torch": "torch.autograd.function", "jax": "jax._src.custom_", "autograd": "autograd.tracer"}


def loaded() -> list[Framework]:
    """The other frameworks that are in use. Whoever has made one of their arrays has imported them."""
    return [adapter() for package, adapter in _ADAPTERS.items() if package in sys.modules]


def by_arrays(leaves: Sequence[Any]) -> Framework | None:
    return next((each for leaf in leaves for each in loaded() if each.is_own(leaf)), None)


def has_tensors(leaves: Sequence[Any]) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves)


def by_trial(explore: Callable[[Framework], Exploration], leaves: Sequence[Any], reach: Collection[Any]) -> Exploration:
    """Try the function on minigrad's tensors. If another library is handed them, or answers, it is that one's."""
    device = next((x.device for x in (*leaves, *reach) if isinstance(x, Tensor) and x.device != CPU), CPU)
    ours, met, cause = Minigrad(device), set[str](), None
    try:
        with _noting_libraries(met):
            found = _sparing_pytorch(lambda: explore(ours), reach)
        met.update(package_of(type(y)).removesuffix("lib") for y in found.results)
        if met.isdisjoint(_CALLS):
            return found
    except Exception as error:
        if (
            not met
            and isinstance(error, TypeError | AttributeError | ValueError | RuntimeError)
            and not has_tensors(leaves)
        ):
            met.update(_ADAPTERS.keys() & map(package_of, reach))  # it may just have refused the tensors
        if not met:
            raise
        cause = error
    package = next(each for each in _CALLS if each in met)
    arrays = [x for x in leaves if is_inexact(x)]
    if (package == "jax" and all(map(is_numpy, arrays))) or (
        package == "torch" and all(type(x) is float for x in arrays)
    ):
        return explore(_ADAPTERS[package]())
    raise foreign_rules(package) from cause


def foreign_rules(package: str, advice: str = "") -> TypeError:
    return TypeError(
        f"gradcheck: the function is one of {package}, whose gradient rules would not run on these arrays. "
        f"Write {_CALLS[package]}{advice}"
    )


def _sparing_pytorch(explore: Callable[[], Exploration], reach: Collection[Any]) -> Exploration:
    if "torch" not in sys.modules:
        return explore()
    found: list[Exploration] = []
    Torch().explore(lambda: found.append(explore()) or [], reach)  # type: ignore[func-returns-value]
    return found[0]


@contextmanager
def _noting_libraries(met: set[str]) -> Iterator[None]:
    """Note each library whose rules are handed one of our tensors. Inside a custom op there are only arrays."""

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        package = (module := str(frame.f_globals.get("__name__"))).partition(".")[0]
        is_rule = package in _CALLS and module.startswith(_RULES.get(package, ""))
        if is_rule and any(
            type(x) is Tensor for x in pytree.flatten(list(frame.f_locals.values()), opens=pytree.never)[0]
        ):
            met.add(package)

    outer = sys.gettrace()
    sys.settrace(outer if _CALLS.keys().isdisjoint(sys.modules) else on_call)
    try:
        yield
    finally:
        sys.settrace(outer)
