"""bfloat16, low-bit and quantized types."""

import copy
import pickle
import pickletools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from peers import torch

import minigrad as mg

QUANTIZED = {
    mg.quint8(0.1, 7): (0, 255),
    mg.quint4(0.25, 8): (0, 15),
    mg.qint8(0.5): (-128, 127),
    mg.qint4(1e-5): (-8, 7),
    mg.qint32(0.01): (-(2**31), 2**31 - 1),
}
LOW_BIT = {mg.intb1: 1, mg.intb2: 3, mg.intb4: 15}
each_coded = pytest.mark.parametrize("dtype", [*QUANTIZED, *LOW_BIT], ids=str)


def sample(dtype):
    codes = np.array([[1, -1, 1], [-1, -1, 1]]) + (dtype.qparams.zero_point if dtype.qparams else 0)
    return codes, mg.Tensor(codes, dtype)


def test_bfloat16_is_that_of_ml_dtypes():
    x = mg.tensor([1.0, 1.00390625], "bfloat16")
    assert x.dtype == mg.bfloat16 == ml_dtypes.bfloat16
    assert (x.astype("float32").tolist(), (x + mg.ones(2, mg.float16)).dtype) == ([1, 1], np.float32)


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
def test_16_bit_sums_are_carried_in_float32(dtype):
    x, w = mg.ones(4096, dtype), mg.ones(1, dtype, requires_grad=True)
    results = [x.sum(), x @ x, x.cumsum()[-1], mg.gradients((w * x).sum(), w)[0][0], x.mean() * 4096]
    results.append(mg.gradients(sum(w[0] for _ in range(4096)), w)[0][0])
    assert [(y.dtype, float(y)) for y in results] == [(dtype, 4096)] * 6


@pytest.mark.parametrize(("dtype", "highest"), LOW_BIT.items(), ids=str)
def test_low_bit_types_hold_just_the_odd_integers(dtype, highest):
    values = np.arange(-highest, highest + 1, 2, dtype=dtype)
    for x in mg.Tensor(values, dtype), mg.tensor(values, "float32").astype(dtype):
        assert (x.dtype, x.qparams, x.tolist()) == (dtype, None, values.tolist())
        assert_array_equal(x.astype("float64"), values)
    for wrong in 0, 2, highest + 2, -highest - 2, 257, 0.5, np.nan, np.inf:
        with pytest.raises(ValueError, match=f"{dtype} holds the odd integers"):
            mg.Tensor([1, wrong], dtype)
        with pytest.raises(ValueError, match="odd integers"):
            x[0] = wrong
    x[0] = 1
    assert x.tolist() == [1, *values[1:]]


@pytest.mark.parametrize(("dtype", "bounds"), QUANTIZED.items(), ids=str)
def test_quantizing_rounds_to_even_and_saturates(dtype, bounds):
    scale, zero_point = dtype.qparams
    x = np.array([*np.arange(-300, 300) / 2, 1e20, -1e20, np.inf, -np.inf], np.float32) * np.float32(scale)
    codes = np.clip(np.round(x / scale).astype(float) + zero_point, *bounds)
    for convert in mg.astype, mg.jit(mg.astype, strict=True), mg.vmap(mg.astype, (0, None)):
        q = convert(mg.tensor(x, requires_grad=True), dtype)
        assert (q.dtype, q.qparams, q.requires_grad) == (dtype, (scale, zero_point), False)
        assert_array_equal(q.numpy(), codes.astype(dtype), strict=True)
        assert_array_equal(convert(q, "float32"), (codes - zero_point).astype(np.float32) * scale, strict=True)
    assert_array_equal(mg.fake_quantize(x, dtype), q.astype("float32"))
    with pytest.raises(ValueError, match="NaN"):
        mg.astype([np.nan], dtype)


def test_requantizing_goes_by_value():
    assert mg.Tensor([0, 10, 255], mg.quint8(0.5, 10)).astype(mg.qint4(2)).tolist() == [-2, 0, 7]


def test_fake_quantize_agrees_with_pytorch():
    values = np.linspace(-3, 3, 97, dtype=np.float32)
    ours, theirs = mg.tensor(values, requires_grad=True), torch.tensor(values, requires_grad=True)
    a, b = mg.fake_quantize(ours, mg.quint4(0.25, 5)), torch.fake_quantize_per_tensor_affine(theirs, 0.25, 5, 0, 15)
    (a * a).sum().backward()
    (b * b).sum().backward()
    assert (a.tolist(), ours.grad.tolist()) == (b.tolist(), theirs.grad.tolist())


def test_types_are_equal_only_with_equal_settings():
    types = [mg.quint8(1, 0), mg.quint8(1, 1), mg.quint8(2, 0), mg.quint4(1, 0), mg.qint8(1), *LOW_BIT]
    assert all((a == b) == (a is b) for a in types for b in [*types, np.int8, mg.uint8])
    assert {mg.qint8(0.5): "found"}[mg.qint8(np.float32(0.5))] == "found"
    assert mg.ones(1).qparams is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        *[(lambda scale=scale: mg.qint8(scale), ValueError, "scale") for scale in (0, -1, np.nan, np.inf)],
        *[(lambda point=point: mg.quint4(1, point), ValueError, "zero_point") for point in (-1, 16, 0.5)],
        (lambda: mg.Tensor([1.0], mg.qint8(1)), TypeError, "astype"),
        (lambda: mg.Tensor([16], mg.quint4(1, 0)), ValueError, "0 to 15, not 16"),
        (lambda: mg.Tensor([1], mg.qint8(1), requires_grad=True), TypeError, "gradient"),
        (lambda: mg.zeros(2, mg.intb1), ValueError, "odd integers"),
        (lambda: float(mg.Tensor(4, mg.qint8(0.5))), TypeError, "astype"),
        (lambda: mg.stack([mg.Tensor(1, mg.qint8(1)), mg.Tensor(1, mg.qint8(2))]), TypeError, "astype"),
        (lambda: mg.fake_quantize([1.0], mg.intb1), TypeError, "quantized type"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def swapped(x):
    x = x.copy()
    x[[0, 1]] = x[[1, 0]]
    return x


@each_coded
def test_types_survive_moving_the_data(dtype):
    codes, x = sample(dtype)
    moves = [np.ravel, np.transpose, swapped, lambda x: x[1, 2], lambda x: x[[1, 1], ::-1], lambda x: np.stack([x, x])]
    for move in moves:
        for y in move(x), mg.jit(move, strict=True)(x):
            assert (y.dtype, y.tolist()) == (dtype, move(codes).tolist())


@each_coded
def test_types_survive_pickling_under_public_names(dtype):
    codes, x = sample(dtype)
    pickled = pickle.dumps((x, dtype))
    for y, copied in pickle.loads(pickled), copy.deepcopy((x, dtype)):
        assert (y.dtype, copied, y.tolist()) == (dtype, dtype, codes.tolist())
    assert not [text for _, text, _ in pickletools.genops(pickled) if str(text).startswith("minigrad.")]


@each_coded
@pytest.mark.parametrize(
    "compute",
    [
        mg.negative,
        mg.exp,
        mg.sum,
        mg.mean,
        mg.max,
        mg.cumsum,
        mg.sort,
        mg.any,
        mg.isnan,
        lambda x: x + x,
        lambda x: x * 2,
        lambda x: x + mg.ones(3),
        lambda x: x @ x.T,
        lambda x: x < x,
    ],
)
def test_arithmetic_raises(dtype, compute):
    with pytest.raises(TypeError, match="astype"):
        compute(sample(dtype)[1])


@pytest.mark.parametrize(
    "compute", [lambda x: x.sum(1), lambda x: x.prod(0), mg.trace, lambda x: mg.einsum("ij->i", x), mg.cumsum]
)
def test_codes_are_never_added_up(compute):
    with pytest.raises(TypeError, match="astype"):
        compute(mg.tensor([[5, 7], [9, 11]], mg.quint8(0.5, 3)))


@pytest.mark.parametrize("make", [np.array, mg.tensor])
def test_written_codes_are_checked_even_in_their_storage_type(make):
    x = mg.tensor([1, 3], mg.intb2)
    with pytest.raises(ValueError, match="odd integers"):
        x[:] = make([2, 101], "int8")


@pytest.mark.parametrize(
    "fill", [lambda x: np.pad(x, 1), np.tril, np.triu, lambda x: np.diag(x[0]), np.zeros_like, np.ones_like]
)
def test_zero_and_one_are_values_and_not_codes(fill):
    values = np.array([[1.0, 2.0], [3.0, 4.0]])
    assert_array_equal(fill(mg.astype(values, mg.quint8(0.5, 3))).astype("float64").numpy(), fill(values))


def test_low_bit_tensors_can_be_filled_and_padded_without_a_zero():
    assert mg.pad(mg.full(1, 3, mg.intb2), 1, "edge").tolist() == [3, 3, 3]
    assert mg.ones(2, mg.intb1).dtype == mg.intb1


@pytest.mark.parametrize("dtype", [mg.qint8(1.0), mg.intb2])
def test_a_large_broadcast_stays_one(dtype):
    codes = mg.broadcast_to(mg.tensor(3.0), (10**6, 10**6)).astype(dtype).copy()
    assert (codes.numpy().strides, codes[5, 7].item()) == ((0, 0), 3)


def test_an_empty_list_is_a_list_of_codes():
    assert mg.tensor([], mg.qint8(1.0)).shape == (0,)


def test_qint32_keeps_every_digit_of_an_integer():
    integers = [2**24 + 1, 1 - 2**31]
    x = mg.tensor(integers).astype(mg.qint32(1.0))
    assert x.tolist() == x.astype("int32").tolist() == integers


def test_the_like_functions_take_a_quantized_type():
    x, q = mg.ones(2), mg.quint8(0.5, 3)
    assert [mg.zeros_like(x, q).tolist(), mg.ones_like(x, q).tolist()] == [[3, 3], [5, 5]]
