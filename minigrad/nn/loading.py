"""Loading a state dict into a module's tensors, atomically."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..autograd.modes import no_grad
from ..core import dtypes
from ..ops.elementwise.checks import Refuse
from ..tensors.snapshot import copy_beside
from ..tensors.tensor import Tensor

_BATCH_COUNT = "num_batches_tracked"  # of batch norm, which many files leave out


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_tensors(owner: str, own: Mapping[str, Tensor], given: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    if not isinstance(given, Mapping):
        raise TypeError(f"load_state_dict takes a dict of tensors, not a {type(given).__name__}")
    covered = {own[key] for key in given if key in own}  # a tied tensor needs only one of its names
    missing = [key for key in own if own[key] not in covered and key.rpartition(".")[2] != _BATCH_COUNT]
    keys = IncompatibleKeys(missing, [key for key in given if key not in own])
    faults = [f"{kind} keys {found}" for kind, found in zip(("missing", "unexpected"), keys) if found and strict]
    values: dict[Tensor, tuple[str, Tensor]] = {}
    for key in filter(given.__contains__, own):
        try:
            value = _fitted(given[key], own[key])
            first, earlier = values.setdefault(own[key], (key, value))
            if first != key:
                _check_tie(first, earlier, value)
        except (TypeError, ValueError) as error:
            faults.append(f"{key!r}: {error}")
    if faults:
        raise ValueError(f"the state dict does not fit this {owner}: {'; '.join(faults)}")
    with no_grad():
        for tensor, (_, value) in values.items():
            tensor._rebind(value)
    return keys


def _check_tie(name: str, a: Tensor, b: Tensor) -> None:
    message = f"it is tied to {name!r}, but has another value; remove one of the two keys, or untie them in the model"
    if not isinstance(a.dtype, np.dtype):  # a low-bit type has no comparisons
        a, b = a.astype(dtypes.float32), b.astype(dtypes.float32)
    Refuse(message)((a != b) & ((a == a) | (b == b)), b)


def _fitted(given: Any, like: Tensor) -> Tensor:
    if hasattr(given, "is_sparse"):  # PyTorch's, which hands NumPy neither bfloat16 nor what requires a gradient
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() and given.element_size() < 4 else given
    value = copy_beside(like, given)
    if value.shape == (1,) and not like.shape:  # as tools write a number, if they know no arrays without axes
        return _fitted(given[0], like)
    if value.shape != like.shape:
        raise ValueError(f"the shape is {value.shape}, not {like.shape}")
    if value.dtype == like.dtype == value.dtype:  # both ways, as NumPy takes a low-bit type for its integer type
        return value
    if dtypes.rank(value.dtype) > dtypes.rank(like.dtype):  # as when averaging makes floats of batch norm's count
        if dtypes.is_integer(like.dtype) and dtypes.is_float(value.dtype) and (value.astype(like.dtype) == value).all():
            return value.astype(like.dtype)
        raise TypeError(f"the type is {value.dtype}, not {like.dtype}, and converting it would change it")
    fitted = copy_beside(like, given, like.dtype)  # not from `value`, where Python floats have been rounded to float32
    if dtypes.is_integer(like.dtype):
        Refuse(f"it holds {{}}, which {like.dtype} cannot")(fitted != value, value)
    return fitted
