"""A stand-in for CuPy 14. NumPy computes, but what CuPy refuses is refused, and what it gets wrong goes wrong.

It has two GPUs, streams and graph capture, so the tests run minigrad's real code for `device="cuda"`. The facts are
from CuPy's source and documentation. It cannot show what its kernels do at extreme values, or anything about timing.
"""

import numbers
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np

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
    "at": {np.add, np.maximum, np.minimum},
}
ATOMIC = {"int32", "int64", "uint32", "uint64", "float32", "float64"}
COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
UPLOADS = {np.array, np.asarray, np.asanyarray, np.ascontiguousarray}
SHARED_ATTRIBUTES = {"shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"}
WRAPPED_ATTRIBUTES = {"T", "mT", "real", "imag", "base"}
METHODS = {
    *["all", "any", "argmax", "argmin", "argpartition", "argsort", "astype", "clip", "conj", "copy", "cumprod"],
    *["cumsum", "diagonal", "dot", "fill", "flatten", "max", "mean", "min", "nonzero", "partition", "prod", "ravel"],
    *["repeat", "reshape", "round", "searchsorted", "sort", "squeeze", "std", "sum", "swapaxes", "take", "trace"],
    *["transpose", "var", "view"],
}
VIEWS = {"broadcast_to", "diagonal", "moveaxis", "squeeze", "swapaxes", "transpose", "view", "as_strided"}
TAKE_NO_SCALARS = {"concatenate", "stack", "dot", "matmul", "searchsorted", "solve"}
WAITING = {"nonzero", "flatnonzero", "sliding_window_view"}
THRUST = {"sort", "argsort", "partition", "argpartition", "unique"}
CUSOLVER = {"cholesky", "det", "eig", "eigh", "inv", "qr", "slogdet", "solve", "svd"}


def _take_along_axis(x, indices, axis):
    """It comes down to indexing, with its pitfalls."""
    key = list(np.indices(x.shape, sparse=True))
    key[axis] = indices
    return x[tuple(key)]


class State:
    def __init__(self):
        self.gpus, self.current = 2, 0
        self.recording = None  # during a capture, the kernels so far
        self.allocator, self.linalg = None, "ignore"
        self.waits = self.launches = 0


state = State()


def _refuse_in_capture(what):
    if state.recording is not None:
        raise RuntimeError(f"the current stream is capturing, so {what} is disallowed")


def _wait():
    _refuse_in_capture("waiting for the device")
    state.waits += 1


def _inside(value, is_view=False):
    """The NumPy arrays inside the stand-ins of an argument. One on the host, or on another GPU, is refused."""
    if isinstance(value, np.ndarray):
        raise TypeError("an array on the host cannot meet one on the device")
    if type(value) in (list, tuple):
        return type(value)([_inside(item, is_view) for item in value])
    if not isinstance(value, StandIn):
        return value
    if not is_view and value.device.id != state.current:
        raise ValueError(f"the array resides on device {value.device.id}, but the current one is {state.current}")
    if not is_view and value.dtype.names:
        raise TypeError("no kernel takes a structured type")
    return value._array


def _outside(result, device=None):
    if isinstance(result, list | tuple):
        return type(result)([_outside(part, device) for part in result])
    return StandIn(result, device) if isinstance(result, np.ndarray | np.generic) else result


def _write(kernel):
    """Run a kernel that writes in place; during a capture, only note it."""
    kernel() if state.recording is None else state.recording.append(kernel)


def _computed(kernel, inputs):
    """The result of a kernel. During a capture it is garbage, until the graph is launched."""
    result = kernel()
    if state.recording is None or not isinstance(result, np.ndarray | np.generic):
        return result
    if any(np.may_share_memory(result, x) for x in inputs if isinstance(x, np.ndarray)) or not result.size:
        return result
    assert state.allocator, "a graph would go on using memory that the default pool gives to others"
    room = np.full_like(result, 113)
    _write(lambda: np.copyto(room, kernel()))
    return room


def _check(name, args, kwargs):
    if lacking := kwargs.keys() & (NO_FUNCTION_TAKES | LACKING_KEYWORDS.get(name, set())):
        raise TypeError(f"{name} takes no {', '.join(lacking)} on the device")
    if name in ("sort", "argsort") and kwargs.get("kind") not in (None, "stable"):
        raise ValueError("the device has only a stable sort")
    operands = args[0] if name in ("concatenate", "stack") else args[:2]
    if name in TAKE_NO_SCALARS and not all(isinstance(x, StandIn) for x in operands):
        raise TypeError(f"{name} takes only arrays on the device")
    if name == "solve" and args[1].ndim > 1 and args[0].shape[:-1] != args[1].shape[:-1]:
        raise ValueError("solve does not broadcast on the device")
    if name == "arange" and kwargs.get("dtype"):
        [np.dtype(kwargs["dtype"]).type(bound) for bound in args[::2]]  # the start and the step must fit
    if name in THRUST:
        assert state.recording is None, "Thrust waits for the device, which ruins a capture"
    if "fft" in name:
        assert state.recording is None, "a graph would go on using a plan that the cache of plans frees"
    if name in WAITING:
        _wait()
    if name in CUSOLVER or (name in ("dot", "matmul") and args[0].dtype.kind not in "biu"):
        _refuse_in_capture("a call of cuBLAS or cuSOLVER")
    if name in ("concatenate", "stack") and len(operands) > 8:
        _refuse_in_capture("an upload of the parts' addresses")


def _call(function, name, *args, **kwargs):
    _check(name, args, kwargs)
    if name.endswith("_like") and not kwargs.get("shape"):  # `()` counts as none
        kwargs.pop("shape", None)
    if name == "take":
        kwargs["mode"] = "wrap"
    device, out = args[0].device.id if name in VIEWS else None, kwargs.get("out")
    if name == "reshape" and args[0].flags.c_contiguous:
        device = args[0].device.id
    args, kwargs = _inside(args, device is not None), {key: _inside(value) for key, value in kwargs.items()}

    def kernel():
        return function(*args, **kwargs)

    if out or function in (np.ndarray.fill, np.ndarray.sort, np.ndarray.partition):
        if name in THRUST and not args[0].flags.c_contiguous:
            raise NotImplementedError("the device sorts in place only what is contiguous")
        _write(kernel)
        return out and out[0]
    if name == "count_nonzero":
        return StandIn(_computed(lambda: np.asarray(kernel()), ()))
    try:
        result = _computed(kernel, args)
    except np.linalg.LinAlgError:
        if state.linalg == "raise":
            raise
        result = np.full_like(args[-1], np.nan)
    if name == "where" and result.dtype.name == "bfloat16":
        return StandIn(result).astype(np.float32)
    return _outside(tuple(result) if isinstance(result, tuple) else result, device)


def _at(ufunc, target, index, values):
    if target.dtype.name not in ATOMIC and (ufunc, target.dtype) != (np.add, np.float16):
        raise TypeError(f"the device has no {ufunc.__name__}.at for {target.dtype}")
    (array, values), key = _inside((target, values)), target._key(index)
    if ufunc is not np.add and array.dtype.kind == "f":  # by C's `fmaxf` and `fminf`, even in float64
        return _write(lambda: getattr(np, f"f{ufunc.__name__[:3]}").at(array, key(), np.float32(values)))
    return _write(lambda: ufunc.at(array, key(), values))


class StandIn(np.lib.mixins.NDArrayOperatorsMixin):
    """`cupy.ndarray`."""

    __cuda_array_interface__ = None

    def __init__(self, array, device=None):
        self._array, self.device = np.asarray(array), Device(state.current if device is None else device)

    def get(self):
        _wait()
        return self._array.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("an array on the device is not converted implicitly; use .get()")

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if ufunc in LACKING or not all(
            isinstance(x, StandIn | np.ndarray | np.generic | numbers.Number) for x in inputs
        ):
            return NotImplemented
        if ufunc not in UFUNC_METHODS.get(method, {ufunc}):
            raise NotImplementedError(f"the device has no {ufunc.__name__}.{method}")
        if method == "__call__" and (lacking := kwargs.keys() - UFUNC_KEYWORDS):
            raise TypeError(f"{ufunc.__name__} takes no {', '.join(lacking)} on the device")
        if method == "at":
            return _at(ufunc, *inputs)
        if ufunc in COMPARISONS:  # a NumPy scalar on the left of one arrives as a 0-d array
            inputs = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        return _call(getattr(ufunc, method), ufunc.__name__, *inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function in LACKING or not all(issubclass(kind, StandIn | np.ndarray) for kind in types):
            return NotImplemented
        if function is np.take_along_axis:
            return _take_along_axis(*args, **kwargs)
        if function in UPLOADS and not isinstance(args[0], StandIn):
            return asarray(function(*args, **kwargs))
        return _call(function, function.__name__, *args, **kwargs)

    def __getattr__(self, name):
        if name in SHARED_ATTRIBUTES:
            return getattr(self._array, name)
        if name in WRAPPED_ATTRIBUTES:
            return _outside(getattr(self._array, name), self.device.id)
        if name in METHODS:
            return lambda *args, **kwargs: _call(getattr(np.ndarray, name), name, self, *args, **kwargs)
        if name in ("item", "tolist", "tobytes"):
            return getattr(self.get(), name)
        raise AttributeError(f"an array on the device has no {name}")

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._array.flags.c_contiguous, f_contiguous=self._array.flags.f_contiguous)

    def _key(self, key):
        """A function that gives `key` for NumPy. Arrays in it may be on the host, and are never out of range."""
        entries = key if type(key) is tuple else (key,)
        entries = _inside([asarray(e) if type(e) in (list, np.ndarray) else e for e in entries])
        is_mask = [isinstance(e, np.ndarray) and e.dtype == bool for e in entries]
        if sum(is_mask) > 1:
            raise IndexError("the device takes only one mask in an index")
        if any(is_mask):
            _wait()
        widths = [e.ndim if mask else int(e is not None and e is not ...) for e, mask in zip(entries, is_mask)]

        def wrapped_around():
            axis = 0
            for entry, mask, width in zip(entries, is_mask, widths):
                wraps = isinstance(entry, np.ndarray) and not mask and self.shape[axis]
                yield np.asarray(entry % self.shape[axis]) if wraps else entry
                axis += self.ndim - sum(widths) if entry is ... else width
            if not any(entry is ... for entry in entries):
                yield ...

        return lambda: tuple(wrapped_around())

    def __getitem__(self, key):
        key = self._key(key)
        array = _inside(self, is_view=not any(isinstance(entry, np.ndarray) for entry in key()))
        return StandIn(_computed(lambda: array[key()], [array]), self.device.id)

    def __setitem__(self, key, values):
        """Of several writes to one place any may win; here it is the first, since in NumPy it is the last."""
        key, array = self._key(key), _inside(self)
        if not any(isinstance(entry, np.ndarray) for entry in key()):
            values = _inside(values)
            return _write(lambda: array.__setitem__(key(), values))
        values = _inside(values if isinstance(values, StandIn | np.ndarray) else asarray(np.array(values, self.dtype)))

        def kernel():
            places = np.arange(self.size).reshape(self.shape)[key()]
            written = np.empty(places.shape, self.dtype)
            written[...] = values
            array.flat[places.ravel()[::-1]] = written.ravel()[::-1]

        return _write(kernel)

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __repr__(self):
        return repr(self.get())

    def __str__(self):
        return str(self.get())


def asarray(data, order="K"):
    if isinstance(data, StandIn):
        if data.device.id == state.current:
            return data.astype(data.dtype, order, copy=False)
        if not (data.flags.c_contiguous or data.flags.f_contiguous):
            raise NotImplementedError("only what is contiguous can be copied between devices")
        return StandIn(data._array.copy())
    _refuse_in_capture("a transfer from the host")
    return StandIn(np.array(data))


def _from_dlpack(producer):
    in_disguise = SimpleNamespace(__dlpack__=lambda **options: producer.__dlpack__(max_version=(1, 0)))
    return StandIn(np.from_dlpack(in_disguise), producer.__dlpack_device__()[1])


class Device:
    def __init__(self, number):
        self.id = number

    def use(self):
        assert self.id < state.gpus
        state.current = self.id

    def synchronize(self):
        _wait()


class Graph:
    def __init__(self, kernels):
        self._kernels, self._device = kernels, state.current

    def launch(self):
        assert state.current == self._device
        state.launches += 1
        with np.errstate(all="ignore"):
            for kernel in self._kernels:
                kernel()


class Stream:
    def __init__(self, non_blocking=False):
        self._device, self._is_current = state.current, False

    def __enter__(self):
        assert state.current == self._device
        self._is_current = True

    def __exit__(self, *exception):
        self._is_current = False

    def begin_capture(self):
        assert self._is_current and state.recording is None
        state.recording = []

    def end_capture(self):
        kernels, state.recording = state.recording, None
        return Graph(kernels)


@contextmanager
def _setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


def _count_devices():
    if not state.gpus:
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return state.gpus


def modules():
    """`cupy` and `cupyx`, freshly started."""
    state.__init__()
    cupy, cupyx = ModuleType("cupy"), ModuleType("cupyx")
    cupy.__version__, cupy.ndarray, cupy.asarray = "14.0.0", StandIn, asarray
    cupy.zeros = lambda shape, dtype: StandIn(np.zeros(shape, dtype))
    cupy.full = lambda shape, value, dtype: StandIn(np.full(shape, value, dtype))
    cupy.add, cupy.maximum = (SimpleNamespace(at=partial(_at, ufunc)) for ufunc in (np.add, np.maximum))
    cupy.empty = lambda shape, dtype: StandIn(np.full(shape, 113).astype(dtype))
    cupy.from_dlpack = _from_dlpack
    cupy.lib = SimpleNamespace(
        stride_tricks=SimpleNamespace(
            as_strided=lambda *args: _call(np.lib.stride_tricks.as_strided, "as_strided", *args)
        )
    )
    cupy.cuda = SimpleNamespace(
        Device=Device,
        Stream=Stream,
        MemoryPool=lambda allocator: SimpleNamespace(malloc=allocator),
        using_allocator=lambda allocator: _setting("allocator", allocator),
        runtime=SimpleNamespace(getDeviceCount=_count_devices),
    )
    cupyx.errstate = lambda *, linalg: _setting("linalg", linalg)
    return {"cupy": cupy, "cupyx": cupyx}
