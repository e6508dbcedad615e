"""Creation, arithmetic, shapes, indexing, reductions, order and products."""

import numpy as np
from scipy import special

import minigrad as mg
from minigrad.ops.arrays.reduce import CastReduction
from minigrad.ops.base.call import Call
from minigrad.tensors.public import public
from minigrad.transforms.staging import stage

from .makers import (
    ANY,
    AXES,
    BITS,
    COLUMN,
    CUBE,
    DISCRETE,
    FLOAT,
    LABELS,
    MADE,
    MASK,
    ONE_AXIS,
    PICKS,
    POSITIVE,
    POSITIVE_ROW,
    ROW,
    SCANS,
    SHIFT,
    SORTS,
    WITH_NAN,
    Case,
    Data,
    N,
    X,
    dunder,
    op,
    syntax,
)


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def added(x, index, values):
    x = x.copy()
    x[index] += values
    return x


def scan(ufunc):
    def reference(x, axis=None, exclusive=False, reverse=False):
        rows = np.moveaxis(x.ravel() if axis is None else x, axis or 0, 0)
        out = np.empty(rows.shape, ufunc.reduce(rows).dtype)
        for i in range(len(rows)):
            out[i] = ufunc.reduce(rows[i + exclusive :] if reverse else rows[: i + 1 - exclusive])
        return np.moveaxis(out, 0, axis or 0)

    return reference


def argsort(x, axis=-1, descending=False):
    rows = np.moveaxis(x.ravel() if axis is None else x, axis or 0, -1)
    order = np.empty(rows.shape, np.int64)
    for at in np.ndindex(rows.shape[:-1]):
        keys = [(True, 0) if value != value else (False, value) for value in rows[at].tolist()]
        order[at] = sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)  # stable either way
    return np.moveaxis(order, -1, axis or 0)


def sort(x, axis=-1, descending=False):
    indices = argsort(x, axis, descending)
    return np.take_along_axis(x, indices, axis), indices


def topk(x, k, axis=-1, descending=True, sorted=True, kth_only=False, overflow="error", flat_indices=False):
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    order = argsort(x, axis, descending != (k < 0))
    missing = max(abs(k) - x.shape[axis], 0)
    if missing and overflow == "error":
        raise ValueError("k is too large")
    offsets = np.arange(x.size).reshape(x.shape)
    results = []
    for part, filler in (
        (np.take_along_axis(x, order, axis), 0),
        (order, -1),
        (np.take_along_axis(offsets, order, axis), -1),
    ):
        rows = np.moveaxis(part, axis, -1)[..., : abs(k)]
        rows = np.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, missing * (overflow == "pad"))], constant_values=filler)
        results.append(rows[..., -1] if kth_only else np.moveaxis(rows, -1, axis))
    return (*results[:2], results[2].ravel()) if flat_indices else tuple(results[:2])


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def logsumexp(x, axis=None, keepdims=False):
    return np.log(np.sum(np.exp(x), axis, keepdims=keepdims))


def linear(x, weight, bias=0):
    return x @ weight.T + bias


def cross_entropy(x, labels, ignore_index=-100, reduction="mean"):
    used = labels != ignore_index
    losses = -log_softmax(x)[np.arange(len(x)), labels * used] * used
    return losses if reduction == "none" else losses.sum() / used.sum()


CASES = [
    # Creation
    op("tensor", X, ref=np.array, **DISCRETE),
    op("asarray", X, ref=np.asarray, **ANY),
    op("zeros", (2, 3), **MADE),
    op("ones", (2, 3), **MADE),
    op("full", (2, 3), 1.5, **MADE),
    op("full", (2, 4), ROW, ref=np.full, **ANY),
    op("zeros_like", X, **DISCRETE),
    op("ones_like", X, **DISCRETE),
    op("full_like", X, 7, **DISCRETE),
    op("arange", 5, **MADE),
    op("arange", 1, 2, 0.25, **MADE),
    op("linspace", 0, 1, 5, endpoint=False, **MADE),
    op("eye", 2, 3, k=1, **MADE),
    # Elementwise
    *[op(name, X) for name in ("negative", "square", "abs", "sign", "exp", "tanh", "sin", "cos")],
    *[op(name, POSITIVE) for name in ("sqrt", "log")],
    *[op(name, COLUMN, ROW, **ANY) for name in ("add", "multiply", "maximum", "minimum")],
    *[op(name, COLUMN, POSITIVE_ROW) for name in ("subtract", "divide", "floor_divide", "remainder")],
    op("power", POSITIVE, POSITIVE_ROW),
    op("power", X, 3),
    op("power", POSITIVE, -0.5),
    op("relu", X, ref=lambda x: np.maximum(x, 0)),
    op("sigmoid", X, ref=special.expit),
    op("clip", X, -1, 2),
    op("clip", X, None, 0.5),
    op("clip", X, None, None),
    op("clip", X, COLUMN, ROW),
    op("where", MASK, X, COLUMN, **ANY),
    op("where", MASK, 2, X),
    op("astype", X, "float64", float_type="float64", **ANY),
    op("astype", X, "int32", **DISCRETE),
    op("copy", X, **ANY),
    # Logic
    *[
        op(name, X, ROW, **DISCRETE)
        for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    ],
    *[op(name, X, ROW, **DISCRETE) for name in ("logical_and", "logical_or", "logical_xor")],
    *[op(name, WITH_NAN, **DISCRETE) for name in ("isnan", "isinf", "isfinite", "logical_not")],
    *[op(name, X, ROW, **BITS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")],
    *[op(name, X, POSITIVE_ROW, **SHIFT) for name in ("left_shift", "right_shift")],
    op("invert", X, **BITS),
    # Operators
    *[case for name in ("add", "sub", "mul", "truediv", "floordiv", "mod") for case in dunder(name, X, POSITIVE_ROW)],
    *[case for name in ("eq", "ne", "lt", "le", "gt", "ge") for case in dunder(name, X, ROW, **DISCRETE)],
    *[case for name in ("and", "or", "xor") for case in dunder(name, X, ROW, **BITS)],
    *[case for name in ("lshift", "rshift") for case in dunder(name, X, POSITIVE_ROW, **SHIFT)],
    *[case for name in ("neg", "pos", "abs") for case in dunder(name, X)],
    *dunder("invert", X, **BITS),
    *dunder("pow", POSITIVE, POSITIVE_ROW),
    *dunder("matmul", X, Data((4, 4))),
    syntax("__rmatmul__", lambda x: [[1, 2, 3, 4]] @ x, Data((4, N)), **FLOAT),
    # Shapes
    op("reshape", CUBE, (4, -1), **ANY),
    op("ravel", CUBE, **ANY),
    op("expand_dims", X, (0, -1), **ANY),
    op("squeeze", Data((1, N, 1))),
    op("squeeze", Data((1, N, 1)), axis=2),
    op("transpose", CUBE, **ANY),
    op("transpose", CUBE, (1, -1, 0)),
    op("swapaxes", CUBE, 0, -1),
    op("moveaxis", CUBE, (0, 1), (-1, 0)),
    op("broadcast_to", COLUMN, (2, 3, 4), **ANY),
    op("flip", CUBE, **ANY),
    op("flip", CUBE, axis=(0, -1)),
    op("stack", [X, X, X], axis=-2, **ANY),
    op("stack", [X, X]),
    op("concatenate", [X, COLUMN, X], axis=-1, **ANY),
    op("concatenate", [X, ROW], axis=None),
    syntax("T", lambda x: x.T, CUBE),
    syntax("mT", lambda x: x.mT, CUBE),
    syntax("Tensor.flatten", lambda x: x.flatten(), CUBE),
    Case("detach", lambda x: x.detach(), lambda x: x, [X], **DISCRETE),
    # Indexing and assignment
    op("take", X, PICKS, **ANY),
    op("take", X, PICKS, axis=1),
    op("take_along_axis", X, PICKS[None], axis=1, **ANY),
    op("take_along_axis", X, PICKS, axis=None),
    syntax("__getitem__ integers", lambda x: x[1, -1], X, **ANY),
    syntax("__getitem__ slices", lambda x: x[::-1, None, ..., 1::2], CUBE),
    syntax("__getitem__ overlapping", lambda x: x[:, 1:] * x[:, :-1] + x[:, :1], X),
    syntax("__getitem__ array", lambda x, i: x[:, i], X, PICKS, **ANY),
    syntax("__getitem__ arrays apart", lambda x, i: x[[[1], [0]], :, i], CUBE, PICKS),
    syntax("__getitem__ mask", lambda x, mask: x[..., mask], X, MASK),
    syntax("__getitem__ own mask", lambda x: x[x > 0], X, fixed_size=False),
    syntax("__getitem__ true", lambda x: x[True], X),
    syntax("__setitem__ all", lambda x, v: assigned(x, ..., v), X, ROW, **ANY),
    syntax("__setitem__ number", lambda x: assigned(x, (1, 2), 5), X),
    syntax("__setitem__ slice", lambda x, v: assigned(x, np.s_[:, ::2], v), X, COLUMN, **ANY),
    syntax("__setitem__ itself", lambda x: assigned(x, np.s_[:, 1:], x[:, :-1]), X),
    syntax("__setitem__ repeats", lambda x, i, v: assigned(x, np.s_[:, i], v), X, PICKS, Data((N, 5))),
    syntax("__setitem__ mask", lambda x, mask, v: assigned(x, np.s_[:, mask], v), X, MASK, Data((3,))),
    syntax("__setitem__ own mask", lambda x, v: assigned(x, x > 0, v), X, Data(())),
    syntax("__setitem__ add", lambda x, v: added(x, np.s_[:, 1:3], v), X, COLUMN),
    # Reductions and scans
    *[op(name, CUBE, **axes, **ANY) for name in ("sum", "prod", "mean", "min", "max") for axes in AXES],
    *[op(name, CUBE, **axes, **ANY) for name in ("var", "std") for axes in [*AXES, {"axis": 1, "ddof": 1}]],
    *[op(name, CUBE, **axes, **DISCRETE) for name in ("any", "all") for axes in AXES],
    Case("any of a huge tensor", public(CastReduction((1,), False, "any")), lambda x: x.any(1), [CUBE], **DISCRETE),
    *[op(name, CUBE, **axes, **DISCRETE) for name in ("argmin", "argmax") for axes in ONE_AXIS],
    *[op(name, Data((2, N, 4), nan=True), **axes) for name in ("nansum", "nanmean") for axes in AXES[:5]],
    *[op("median", CUBE, **axes) for axes in ONE_AXIS],
    op("median", Data((2, 3, 4)), axis=(-1, 0)),  # NumPy's own fails on empty arrays here
    *[op("logsumexp", CUBE, ref=logsumexp, **axes) for axes in AXES],
    *[op(name, WITH_NAN, axis=1, **MADE) for name in ("sum", "min", "max", "median", "argmin", "argmax")],
    *[op("cumsum", CUBE, ref=scan(np.add), **options, **ANY) for options in SCANS],
    *[op("cumprod", CUBE, ref=scan(np.multiply), **options, **ANY) for options in SCANS],
    op("cumsum", X, axis=1),
    op("cumprod", X, axis=1),
    # Order
    *[op("sort", CUBE, ref=sort, **options, **ANY) for options in SORTS],
    *[op("argsort", WITH_NAN, ref=argsort, **options, **DISCRETE) for options in SORTS],
    *[op("topk", CUBE, 2, ref=topk, **options, **ANY) for options in SORTS],
    *[op("topk", CUBE, ref=topk, k=k, descending=False) for k in (0, 1, 4, -1)],
    op("topk", CUBE, 1, ref=topk, sorted=False),
    op("topk", CUBE, 2, ref=topk, axis=1, kth_only=True),
    op("topk", CUBE, 2, ref=topk, axis=1, flat_indices=True),
    op("topk", CUBE, 5, ref=topk, axis=1, overflow="clamp"),
    op("topk", CUBE, -5, ref=topk, axis=1, overflow="pad", flat_indices=True, **ANY),
    op("topk", CUBE, 5, ref=topk, overflow="pad", kth_only=True, flat_indices=True),
    # Products
    *[op("matmul", a, b, **ANY) for a in (ROW, X, CUBE) for b in (ROW, Data((4, N)), Data((3, 1, 4, 2)))],
    op("matmul", Data((2, N)), Data((N, 4))),
    *[op("dot", a, b, **ANY) for a in (ROW, CUBE) for b in (ROW, Data((4, N)), Data((3, 1, 4, 2)))],
    op("linear", X, Data((2, 4)), ref=linear),
    op("linear", X, Data((2, 4)), Data((2,)), ref=linear),
    op("linear", CUBE, Data((N, 4)), Data((N,)), ref=linear),
    op("linear", ROW, ROW, Data(()), ref=linear),
    # Softmax
    *[op("softmax", CUBE, ref=softmax, axis=axis) for axis in (1, -1)],
    *[op("log_softmax", CUBE, ref=log_softmax, axis=axis) for axis in (1, -1)],
    op("cross_entropy", Data((3, 4)), LABELS, ref=cross_entropy, **FLOAT),
    op("cross_entropy", Data((3, 4)), LABELS, ref=cross_entropy, ignore_index=0, **FLOAT),
    op("cross_entropy", Data((3, 4)), LABELS, ref=cross_entropy, reduction="none", **FLOAT),
]


def quantized(x):
    return (np.clip(np.round(x / 0.25) + 8, 0, 15) - 8) * 0.25


CASES += [
    Case("astype quantized", lambda x: mg.astype(x, mg.quint4(0.25, 8)).astype(x.dtype), quantized, [X], **MADE),
    Case("fake_quantize", lambda x: mg.fake_quantize(x, mg.quint4(0.25, 8)).detach(), quantized, [X], **MADE),
]


def staged(function):
    """`function` as one op that holds its graph."""

    def call(*inputs):
        inputs = [mg.asarray(x) for x in inputs]
        graph, captured, *_ = stage(function, inputs)
        return Call(graph)(*inputs, *captured)[0]

    return call


CASES += [Case("call", staged(lambda a, b: mg.sin(a) * b + 1), lambda a, b: np.sin(a) * b + 1, [X, ROW])]
