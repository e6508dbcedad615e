"""`functional_call`: a module as a function of its tensors."""

from collections.abc import Mapping
from typing import Any

from ..autograd.trace import TRACE
from ..core import pytree
from ..core.sizes import same_shape
from ..tensors.creation import asarray
from ..tensors.snapshot import Snapshot
from ..tensors.tensor import Tensor, independent
from ..tensors.transactions import Held
from .module import Module


def functional_call(
    module: Module, tensors: Mapping[str, Any], args: Any = (), kwargs: Mapping[str, Any] | None = None
) -> Any:
    """Call `module` with the named parameters and buffers replaced by `tensors`, differentiably.

    The module is left as it was, even on an error. A write to a replaced buffer goes to the replacement.

    >>> mg.functional_call(nn.Linear(2, 1), {"weight": mg.ones((1, 2)), "bias": mg.zeros(1)}, (mg.ones(2),))
    Tensor([2.])
    """
    own = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    if unknown := [name for name in tensors if name not in own]:
        raise KeyError(f"functional_call: the module has no {unknown}; it has {list(own)}")
    replacements: dict[Tensor, Tensor] = {}
    for name, given in tensors.items():
        device = None if isinstance(given, Tensor) else own[name].device  # an array goes where it is needed
        new = replacements.setdefault(own[name], value := asarray(given, device=device))
        if not same_shape(new.shape, own[name].shape):
            raise ValueError(f"functional_call: {name!r} has shape {own[name].shape}, not {new.shape}")
        if new is not value and new._data is not value._data:
            raise ValueError(f"functional_call: {name!r} is tied to another tensor that was given another value")

    # The module keeps its own objects, so ties and `parameters()` hold. To any trace they pass for its own.
    held, births = [Held(tensor) for tensor in replacements], [tensor._born_in for tensor in replacements]
    arrays = {tensor: new._read() for tensor, new in replacements.items()}
    try:
        for each, (array, edge) in zip(held, [(arrays[old], new._edge) for old, new in replacements.items()]):
            each.replace(array, edge)
            each.tensor._born_in = TRACE.get()
        result = module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
        result = pytree.map_leaves(lambda y: independent(y) if isinstance(y, Tensor) and y in arrays else y, result)
        written = {new: independent(old) for old, new in replacements.items() if old._data is not arrays[old]}
    finally:
        for each, birth in zip(held, births):
            each.restore()
            each.tensor._born_in = birth
    for tensor, value in written.items():
        if not isinstance(tensor, Snapshot):
            tensor._rebind(value)
    return result
