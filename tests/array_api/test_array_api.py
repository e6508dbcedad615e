"""The array API namespace against NumPy's, which implements the same standard."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from minigrad import array_api

MATRICES = np.random.default_rng(0).normal(size=(2, 3, 3))

ADAPTED = {
    "sort": lambda xp, x: xp.sort(x, axis=1),
    "argsort": lambda xp, x: xp.argsort(x, axis=0, stable=True),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=-2, include_initial=True),
    "cumulative_sum of nothing": lambda xp, x: xp.cumulative_sum(x[0, 0, :0], include_initial=True),
    "cumulative_prod": lambda xp, x: (xp.cumulative_prod(x, axis=0, include_initial=True), xp.cumulative_prod(x[0, 0])),
    "unique_all": lambda xp, x: xp.unique_all(xp.concat([x, x[:1]])),
    "unique_counts": lambda xp, x: xp.unique_counts(xp.where(x > 1, xp.nan, xp.round(x))),
    "unique_inverse": lambda xp, x: xp.unique_inverse(xp.round(x)),
    "unique_values": lambda xp, x: xp.sort(xp.unique_values(xp.tile(x, (2,)))),
    "shapes": lambda xp, x: xp.permute_dims(xp.expand_dims(xp.reshape(x, (6, -1), copy=True), axis=1), (2, 0, 1)),
    "broadcast_arrays": lambda xp, x: xp.broadcast_arrays(x[0, 0], x[:, :, :1]),
    "meshgrid": lambda xp, x: xp.meshgrid(x[0, 0], x[:, 1, 1], indexing="ij"),
    "empty mask": lambda xp, x: x[xp.zeros((2, 0), dtype=xp.bool, device=x.device)],
    "var": lambda xp, x: xp.var(x, axis=(0, 2), correction=1.5, keepdims=True),
    "nextafter": lambda xp, x: xp.nextafter(x, 0.0),
    "like": lambda xp, x: (x + xp.ones_like(x), xp.zeros_like(x, dtype=xp.int8), xp.full_like(x, 3, device=x.device)),
    "cross": lambda xp, x: xp.linalg.cross(x, x[1, :, :1], axis=-2),
    "diagonal": lambda xp, x: (xp.linalg.diagonal(x, offset=1), xp.linalg.trace(x, offset=-1)),
    "spectra": lambda xp, x: (xp.linalg.eigvalsh(x + x.mT), xp.linalg.svdvals(x[:, :2])),
    "matrix_power": lambda xp, x: [xp.linalg.matrix_power(x, n) for n in (-2, 0, 1, 5)],
    "matrix_rank": lambda xp, x: (xp.linalg.matrix_rank(x[..., :1] @ x[:, :1]), xp.linalg.matrix_rank(x, rtol=0.5)),
    "pinv": lambda xp, x: (xp.linalg.pinv(x[:, :2]), xp.linalg.pinv(x[..., :2] @ x[:, :2], rtol=1e-9)),
    "norms": lambda xp, x: (xp.linalg.vector_norm(x, axis=(0, 1), ord=3), xp.linalg.matrix_norm(x, ord=1)),
    "vecdot": lambda xp, x: xp.vecdot(xp.matrix_transpose(x), x[0], axis=-2),
}


def assert_same(ours, theirs):
    if not isinstance(theirs, tuple | list):
        assert_allclose(ours.numpy(), theirs, rtol=1e-9, atol=1e-12, strict=True)
        return
    assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None)
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("name", ADAPTED)
def test_values_and_gradients(name):
    def function(x):
        return ADAPTED[name](x.__array_namespace__(), x)

    assert_same(function(mg.tensor(MATRICES)), function(MATRICES))
    if name not in ("argsort", "matrix_rank", "unique_counts", "empty mask"):
        assert mg.gradcheck(function, mg.tensor(MATRICES))


def test_all_of_it_compiles():
    def everything(x):
        return [function(x.__array_namespace__(), x) for function in ADAPTED.values()]

    compiled = mg.jit(everything, strict=True)
    for x in MATRICES, MATRICES[::-1] + 0.5:
        assert_same(compiled(mg.tensor(x)), everything(x))


def test_all_of_it_stays_on_a_gpu(gpu):
    assert gpu in array_api.__array_namespace_info__().devices()
    x = array_api.asarray(MATRICES).to_device(gpu)
    for function in ADAPTED.values():
        result = function(array_api, x)
        assert {part.device for part in (result if isinstance(result, tuple | list) else [result])} == {gpu}
        assert_same(result, function(np, MATRICES))


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.arange(1, 8, 3, dtype=xp.uint8, device="cpu"),
        lambda xp: xp.linspace(0, 1, num=4, dtype=xp.float64, endpoint=False),
        lambda xp: xp.eye(2, 3, k=1, dtype=xp.bool),
        lambda xp: xp.full((2,), 7) + xp.zeros((3, 1), dtype=xp.int8) + xp.ones(2, dtype=xp.int32),
        lambda xp: xp.astype(xp.asarray([1.5], dtype=xp.float64), xp.complex64, device="cpu").to_device("cpu"),
        lambda xp: xp.bitwise_invert(xp.bitwise_left_shift(xp.bitwise_right_shift(xp.from_dlpack(np.arange(4)), 1), 2)),
        lambda xp: xp.linalg.pinv(xp.asarray(MATRICES[0, :2] + 1j * MATRICES[1, :2])),
        lambda xp: xp.linalg.pinv(xp.zeros((2, 3), dtype=xp.float64)),
        lambda xp: xp.linalg.pinv(xp.zeros((0, 3), dtype=xp.float64)),
    ],
)
def test_values_from_nothing(call):
    assert_same(call(array_api), call(np))


@pytest.mark.parametrize("matrix", [np.eye(3), np.eye(2, 3), np.diag([2.0, 2.0, 0.0]), 1e-100 * np.eye(3, 2)])
def test_the_pseudo_inverse_has_its_gradient_where_singular_values_repeat(matrix):
    weights, theirs = MATRICES[0, : matrix.shape[1], : matrix.shape[0]], torch.tensor(matrix, requires_grad=True)
    (torch.linalg.pinv(theirs) * torch.tensor(weights)).sum().backward()
    assert_allclose(mg.grad(lambda x: (array_api.linalg.pinv(x) * weights).sum())(matrix), theirs.grad, atol=1e-12)


def test_the_pseudo_inverse_can_keep_singular_values_that_are_mere_rounding():
    x = np.ones((5, 5)) * np.arange(1, 6)
    assert_allclose(mg.linalg.norm(array_api.linalg.pinv(mg.tensor(x), rtol=0)), np.linalg.norm(np.linalg.pinv(x, 0)))


def test_a_reshaped_copy_can_be_written():
    x = mg.zeros(4)
    y = array_api.reshape(x, (2, 2), copy=True)
    y[0, 1] = 1
    assert (x.tolist(), y.tolist()) == ([0, 0, 0, 0], [[0, 1], [0, 0]])


def test_types_are_described_as_numpy_describes_them():
    info, theirs = array_api.__array_namespace_info__(), np.__array_namespace_info__()
    for kind in None, "bool", "integral", "numeric", ("unsigned integer", "real floating", "complex floating"):
        assert info.dtypes(kind=kind) == theirs.dtypes(kind=kind)
    for dtype in info.dtypes(kind=("real floating", "complex floating")).values():
        limits = array_api.finfo(mg.ones(1, dtype))
        assert limits == tuple(getattr(np.finfo(dtype), field) for field in limits._fields)
        assert type(limits.eps) is float
    for types in (mg.bool, mg.bool), (mg.int8, mg.uint8), (mg.float64, mg.complex64), (mg.uint16, mg.int32):
        assert array_api.result_type(mg.ones((), types[0]), types[1], True) == np.result_type(*types)
        assert array_api.can_cast(*types) == np.can_cast(*types)
    assert array_api.iinfo(mg.ones(1, mg.int8)).min == -128
    assert array_api.isdtype(mg.bfloat16, "real floating")
    assert array_api.finfo(mg.bfloat16).eps == 2**-7


def test_the_defaults_are_minigrads():
    info = array_api.__array_namespace_info__()
    made = [array_api.asarray(x).dtype for x in (1.0, 1j, 1)] + [array_api.argmax(mg.ones(1)).dtype]
    assert list(info.default_dtypes().values()) == made == [mg.float32, mg.complex64, mg.int64, mg.int64]
    assert_same(array_api.linspace(0, 1j, 3), np.complex64([0, 0.5j, 1j]))
    assert info.default_device() == info.devices()[0] == array_api.empty(1).device
    assert array_api.ones((1,) * info.capabilities()["max dimensions"]).ndim == 64


def test_every_name_is_there_and_documented():
    for module in array_api, array_api.linalg, array_api.special:
        assert [name for name in module.__all__ if callable(item := getattr(module, name)) and not item.__doc__] == []


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.__array_namespace__(api_version="2031.12"), ValueError, "2024.12"),
        (lambda x: x.to_device("cpu", stream=1), ValueError, "stream"),
        (array_api.cumulative_sum, ValueError, "axis="),
        (lambda x: array_api.linalg.cross(x, x), ValueError, "size 3"),
        (lambda x: array_api.linalg.matrix_power(x, 2), np.linalg.LinAlgError, "square"),
        (lambda x: array_api.isdtype(x.dtype, "float"), ValueError, "real floating"),
        (lambda x: array_api.from_dlpack([1]), AttributeError, "asarray"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(mg.ones((2, 4)))
