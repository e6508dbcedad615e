"""A stand-in for a GPU array. NumPy computes, but what CuPy refuses is refused, and what it gets wrong goes wrong.

The facts are from CuPy's "Differences between CuPy and NumPy", its reference for ufuncs, and its signatures.
Not mirrored: its `linalg` gives invalid results in place of errors, unless `cupyx.errstate` says otherwise.
"""

import numbers
from types import SimpleNamespace

import numpy as np

from minigrad.devices import DEVICE_ARRAYS

LACKING = {
    *[np.block, np.einsum_path, np.geomspace, np.histogram_bin_edges, np.insert, np.nanpercentile, np.nanquantile],
    *[np.polyder, np.polydiv, np.polyint, np.spacing, np.unstack, np.vecdot],
    *[getattr(np, name) for name in ("matvec", "vecmat") if hasattr(np, name)],
    *[getattr(np.linalg, name) for name in ("diagonal", "matrix_norm", "multi_dot", "outer", "svdvals")],
    *[getattr(np.linalg, name) for name in ("tensordot", "trace", "vecdot", "vector_norm")],
}
NO_FUNCTION_TAKES = {"where", "initial", "device", "stable", "mean", "correction", "upper", "hermitian", "sorted"}
LACKING_KEYWORDS = {
    "argpartition": {"kind", "order"},
    "count_nonzero": {"keepdims"},
    "isin": {"kind"},
    "lexsort": {"axis"},
    "partition": {"kind", "order"},
    "take": {"mode"},
}
UFUNC_KEYWORDS = {"out", "dtype", "casting"}
UFUNC_METHODS = {
    "reduce": {np.add, np.multiply},
    "accumulate": {np.add, np.multiply},
    "reduceat": {np.add},
    "at": {np.add, np.subtract, np.maximum, np.minimum, np.bitwise_and, np.bitwise_or, np.bitwise_xor},
}
COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
UPLOADS = {np.array, np.asarray, np.asanyarray, np.ascontiguousarray}
SHARED_ATTRIBUTES = {"shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "item", "tolist", "tobytes"}
WRAPPED_ATTRIBUTES = {"T", "mT", "real", "imag", "base"}
METHODS = {
    *["all", "any", "argmax", "argmin", "argpartition", "argsort", "astype", "clip", "conj", "copy", "cumprod"],
    *["cumsum", "diagonal", "dot", "fill", "flatten", "max", "mean", "min", "nonzero", "partition", "prod", "ravel"],
    *["repeat", "reshape", "round", "searchsorted", "sort", "squeeze", "std", "sum", "swapaxes", "take", "trace"],
    *["transpose", "var", "view"],
}


def _inside(value):
    """The NumPy arrays inside the stand-ins of an argument. One that is on the host is refused."""
    if isinstance(value, np.ndarray):
        raise TypeError("an array on the host cannot meet one on the device")
    if type(value) in (list, tuple):
        return type(value)(map(_inside, value))
    return value._array if isinstance(value, StandIn) else value


def _outside(result):
    if isinstance(result, list | tuple):
        return getattr(result, "_make", type(result))(map(_outside, result))
    return StandIn(result) if isinstance(result, np.ndarray | np.generic) else result


def _call(function, *args, **kwargs):
    name = function.__name__
    if lacking := kwargs.keys() & (NO_FUNCTION_TAKES | LACKING_KEYWORDS.get(name, set())):
        raise TypeError(f"{name} takes no {', '.join(lacking)} on the device")
    if name in ("sort", "argsort") and kwargs.get("kind") not in (None, "stable"):
        raise ValueError("the device has only a stable sort")
    if name in ("concatenate", "stack") and not all(isinstance(part, StandIn) for part in args[0]):
        raise TypeError(f"{name} joins only arrays on the device")
    if name == "take":
        kwargs["mode"] = "wrap"
    result = function(*_inside(args), **{key: _inside(value) for key, value in kwargs.items()})
    return StandIn(result) if name == "count_nonzero" else _outside(result)


class StandIn(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, array):
        self._array = np.asarray(array)

    def get(self):
        return self._array.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("an array on the device is not converted implicitly; use .get()")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        operands = (inputs[0], *inputs[2:]) if method in ("at", "reduceat") else inputs
        if ufunc in LACKING or not all(
            isinstance(x, StandIn | np.ndarray | np.generic | numbers.Number) for x in operands
        ):
            return NotImplemented
        if ufunc not in UFUNC_METHODS.get(method, {ufunc}):
            raise NotImplementedError(f"the device has no {ufunc.__name__}.{method}")
        if method == "__call__" and (lacking := kwargs.keys() - UFUNC_KEYWORDS):
            raise TypeError(f"{ufunc.__name__} takes no {', '.join(lacking)} on the device")
        if method == "at":
            if inputs[0].dtype.kind in "bc" or (inputs[0].itemsize < 4 and inputs[0].dtype != np.float16):
                raise TypeError(f"the device has no {ufunc.__name__}.at for {inputs[0].dtype}")
            return ufunc.at(inputs[0]._array, inputs[0]._wrapped_around(inputs[1]), *_inside(inputs[2:]))
        if ufunc in COMPARISONS:  # a NumPy scalar on the left of one arrives as a 0-d array
            inputs = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        result = _call(getattr(ufunc, method), *inputs, **kwargs)
        return kwargs["out"][0] if "out" in kwargs else result

    def __array_function__(self, function, types, args, kwargs):
        if function in LACKING or not all(issubclass(kind, StandIn | np.ndarray) for kind in types):
            return NotImplemented
        if function in (np.take_along_axis, np.put_along_axis):  # they come down to indexing, with its pitfalls
            return function.__wrapped__(*args, **kwargs)
        if function in UPLOADS and not isinstance(args[0], StandIn):
            return StandIn(function(*args, **kwargs).copy())
        return _call(function, *args, **kwargs)

    def __getattr__(self, name):
        if name in SHARED_ATTRIBUTES:
            return getattr(self._array, name)
        if name in WRAPPED_ATTRIBUTES:
            return _outside(getattr(self._array, name))
        if name in METHODS:
            return lambda *args, **kwargs: _call(getattr(self._array, name), *args, **kwargs)
        raise AttributeError(f"an array on the device has no {name}")

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._array.flags.c_contiguous, f_contiguous=self._array.flags.f_contiguous)

    def _wrapped_around(self, key):
        """`key` for NumPy. Arrays in it may be on the host, and are never out of range."""
        entries = [e._array if isinstance(e, StandIn) else e for e in (key if type(key) is tuple else (key,))]
        entries = [np.asarray(e) if type(e) is list else e for e in entries]
        is_mask = [isinstance(e, np.ndarray) and e.dtype == bool for e in entries]
        if sum(is_mask) > 1:
            raise IndexError("the device takes only one mask in an index")
        widths = [e.ndim if mask else int(e is not None and e is not ...) for e, mask in zip(entries, is_mask)]
        axis = 0
        for place, entry in enumerate(entries):
            if isinstance(entry, np.ndarray) and not is_mask[place] and self.shape[axis]:
                entries[place] = np.asarray(entry % self.shape[axis])
            axis += self.ndim - sum(widths) if entry is ... else widths[place]
        return tuple(entries)

    def __getitem__(self, key):
        return StandIn(self._array[self._wrapped_around(key)])

    def __setitem__(self, key, values):
        """Of several writes to one place any may win; here it is the first, since in NumPy it is the last."""
        places = np.asarray(np.arange(self.size).reshape(self.shape)[self._wrapped_around(key)])
        written = np.empty(places.shape, self.dtype)
        written[...] = _inside(values)
        self._array.flat[places.ravel()[::-1]] = written.ravel()[::-1]

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    def __bool__(self):
        return bool(self._array)

    def __int__(self):
        return int(self._array)

    def __float__(self):
        return float(self._array)

    def __format__(self, spec):
        return format(self._array, spec)

    def __repr__(self):
        return f"StandIn({self._array!r})"


DEVICE_ARRAYS.add(StandIn)
