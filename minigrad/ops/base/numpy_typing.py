"""Calling our version of a NumPy function so that it computes in NumPy's types. A `TypeError` if it does not."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ...core import dtypes, pytree
from ...core.dtypes import DType
from ...core.op import QUIET, Array, Operand
from ...core.sizes import Size
from .numpy_api import call_instead, check_stands_in, implementation
from .operands import cast

Form: TypeAlias = Literal["array", "scalar", "view", "read-only view"]  # of a result in NumPy; a view may be a copy


def _named(names: str) -> set[Any]:
    return {getattr(np, name) for name in names.split() if hasattr(np, name)}


# These only move elements or take a dtype, and have arguments that would not fit a sample.
_FORMS: dict[Any, Form] = {
    **dict.fromkeys(_named("copy pad repeat roll take take_along_axis tile"), "array"),
    **dict.fromkeys(_named("empty_like full_like ones_like zeros_like shape ndim size unravel_index"), "array"),
    **dict.fromkeys(_named("array_split ravel reshape split squeeze unstack"), "view"),
    **dict.fromkeys(_named("broadcast_arrays broadcast_to diagonal"), "read-only view"),
}
_FIRST_IS_NO_DATA = _named("where bincount")
_WITHOUT_WEAK_NUMBERS = _named("searchsorted isin array_equal")
_SAMPLE = 3  # elements along each axis, which `np.cross` needs


def is_numpy_lenient() -> bool:
    """Whether NumPy's error state lets a division by zero or an overflow pass, as native code does."""
    return {*np.geterr().values()} <= {"ignore", "warn"}


def call_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], out: DType | None, dtype: Any = None) -> Array:
    """`ufunc(*inputs)`, in the types of the loop that NumPy would choose."""
    function, inputs = implementation(ufunc), [x if _is_number(x) else _as_array(x) for x in inputs]
    given = [type(_sample(x)) if _is_number(x) else x.dtype for x in inputs]
    options: Any = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    *types, expected = ufunc.resolve_dtypes((*given, out), **options)
    if len(set(types)) > 1 or (ufunc is np.power and given[0] == dtypes.bool_):  # `mask ** 2` is not `np.power`
        raise TypeError(f"np.{ufunc.__name__} has a loop of its own for {given}")
    result = function(*[x if _is_number(x) else cast(x, types[0]) for x in inputs])
    return _checked(ufunc, result, expected)


def call_function(function: Any, args: Any, options: dict[str, Any]) -> tuple[Any, list[Form]]:
    """`function(*args, **options)`, and the form of each result. NumPy tells the types, on tiny samples."""
    check_stands_in(function)
    if options.get("copy", True) is not True and function is not np.astype:
        raise TypeError(f"np.{function.__name__} is asked not to copy")
    if function is np.linalg.lstsq:
        raise TypeError("np.linalg.lstsq gives residuals whose shape depends on the values")
    if function in _FORMS:
        return _moved(function, args, options)
    if function in _WITHOUT_WEAK_NUMBERS:
        args = (*map(_as_array, args[:2]), *args[2:])
    samples = _map_arrays(_sample, (args, options))
    expected, structure = pytree.flatten(QUIET.copy().run(function, *samples[0], **samples[1]))
    if function is np.result_type:
        return expected[0], ["array"]
    if function is not np.astype:
        args, options = _promoted(function, args, options, np.asarray(expected[0]).dtype)
    found = pytree.flatten(call_instead(function, args, options))[0]
    results = [_checked(function, y, np.asarray(like).dtype) for y, like in zip(found, expected, strict=True)]
    arrays = [x for x in pytree.flatten(samples)[0] if isinstance(x, np.ndarray)]
    return pytree.unflatten(structure, results), [_form(like, arrays) for like in expected]


def _moved(function: Any, args: Any, options: dict[str, Any]) -> tuple[Any, list[Form]]:
    args = tuple(map(_as_array, args)) if function is np.broadcast_arrays else args
    result = call_instead(function, args, options)
    leaves = pytree.flatten(result)[0]
    if function in (np.pad, np.take, np.take_along_axis):
        _checked(function, result, args[0].dtype)
    return result, ["scalar" if function is np.take and not result.ndim else _FORMS[function]] * len(leaves)


def _promoted(function: Any, args: Any, options: dict[str, Any], result: DType) -> Any:
    """The arguments, with the data among them in the type that NumPy computes in."""
    first = int(function in _FIRST_IS_NO_DATA)
    data, types = (args[first:], options), list[Any]()
    _map_arrays(lambda x: types.append(getattr(x, "dtype", False)), data)
    if dtypes.kind(result) in "fc" or function is np.where:
        types.append(result)
    common = np.result_type(*types, 1.0 if function in (np.isclose, np.allclose) else False)
    rest, options = _map_arrays(lambda x: x if type(x) is Size else cast(x, common), data)
    if function is np.where:  # both choices may be numbers
        rest = [np.asarray(x, common) if type(x) in (bool, int, float) else x for x in rest]
    return (*args[:first], *rest), options


def _map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """Map over the arrays and dynamic sizes in a pytree. A list of floats counts as an array."""
    if isinstance(tree, dict):
        return {name: _map_arrays(function, item) for name, item in tree.items()}
    if type(tree) is list and float in (kinds := {*map(type, pytree.flatten(tree)[0])}) and kinds <= {int, float}:
        return function(np.array(tree))
    if type(tree) in (list, tuple):
        return type(tree)([_map_arrays(function, item) for item in tree])
    return function(tree) if isinstance(tree, Operand | np.ndarray | np.generic | Size) else tree


def _sample(x: Any) -> Any:
    """A tiny stand-in for an operand. A square one is positive definite."""
    if _is_number(x):
        return x if type(x) is not Size else _SAMPLE if x.is_integer else 1.0
    shape = [_SAMPLE if type(size) is Size else min(size, _SAMPLE) for size in x.shape]
    if not isinstance(x, Operand):
        return np.array(x[tuple(map(slice, shape))])
    return np.array(np.ones(shape) + (np.eye(shape[-2], shape[-1]) if len(shape) > 1 else 0), x.dtype)


def _form(result: Any, operands: Sequence[Array]) -> Form:
    if not isinstance(result, np.ndarray):
        return "scalar"
    if not any(np.may_share_memory(result, x) for x in operands):
        return "array"
    return "view" if result.flags.writeable else "read-only view"


def _is_number(x: Any) -> bool:
    return type(x) in (int, float, complex, Size)


def _as_array(x: Any) -> Array:
    return x if isinstance(x, Operand) else np.asarray(x)


def _checked(function: Any, result: Any, dtype: DType) -> Any:
    if getattr(result, "dtype", dtype) != dtype:
        raise TypeError(f"np.{function.__name__} gives {dtype} on arrays, but {result.dtype} on tensors")
    return result
