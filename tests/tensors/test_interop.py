"""Tensors among other libraries: NumPy's functions and their keywords, DLPack, and data that is not a plain array."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_almost_equal
from peers import torch

import minigrad as mg

DATA = np.array([[1.0, 0.0, 3.0], [4.0, 6.0, 5.0]])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.sum(a=x, axis=1),
        lambda x: np.sum(x, 0, None, None, True),
        lambda x: np.max(x, 1, None, True),
        lambda x: np.mean(x, axis=0, dtype=None, out=None),
        lambda x: np.std(x, 1, None, None, 1),
        lambda x: np.nansum(x, 0, "float32"),
        lambda x: np.nanmean(x, 0, "float32"),
        lambda x: np.reshape(x, shape=(3, 2), order="C"),
        lambda x: np.flip(m=x, axis=0),
        lambda x: np.tile(A=x, reps=2),
        lambda x: np.take(x, [2, 0], 1, mode="raise"),
        lambda x: np.clip(x, None, 2),
        lambda x: np.nan_to_num(x * np.nan, True, 7),
        lambda x: np.pad(array=x, pad_width=1, constant_values=2),
        lambda x: np.sort(x, 1, "stable", None),
        lambda x: np.zeros_like(x, None, "K", shape=4),
        lambda x: np.astype(x, "float32", copy=False),
        lambda x: np.where(x)[1],
        lambda x: divmod(x, 4)[1],
        lambda x: divmod(7, x + 1)[0],
    ],
)
def test_arguments_mean_what_they_do_in_numpy(call):
    result = call(mg.tensor(DATA))
    assert isinstance(result, mg.Tensor)
    assert_allclose(result.numpy(), call(DATA), strict=True)


@pytest.mark.parametrize(
    ("call", "option"),
    [
        (lambda x: np.ravel(x, "F"), "order"),
        (lambda x: np.sum(x, where=DATA > 1), "where"),
        (lambda x: np.max(x, 0, np.zeros(3)), "out"),
        (lambda x: np.take(x, [9], mode="clip"), "mode"),
    ],
)
def test_an_option_that_we_lack_is_refused(call, option):
    with pytest.raises(TypeError, match=option):
        call(mg.tensor(DATA))


@pytest.mark.parametrize("name", ["sum", "prod", "max", "any", "argmin", "cumsum", "nanmean", "count_nonzero"])
def test_a_scalar_can_be_reduced_along_one_axis(name):
    function, x = getattr(np, name), np.array(3.0)
    for axis in 0, -1:
        assert_allclose(function(mg.tensor(x), axis).numpy(), function(x, axis), strict=True)
    with pytest.raises(mg.AxisError):
        function(mg.tensor(x), 1)


def test_numpys_assertions_take_tensors():
    assert_almost_equal(mg.tensor(DATA), DATA)
    with pytest.raises(AssertionError):
        assert_almost_equal(mg.tensor(DATA), DATA + 1)


def test_a_tensor_differs_from_what_is_not_data():
    x = mg.ones(2)
    assert [object(), {}, None, "a", x].index(x) == 4


@pytest.mark.parametrize("consume", [np.from_dlpack, torch.from_dlpack])
def test_dlpack_export_copies(consume):
    x = mg.tensor(DATA).T[::-1]
    theirs = consume(x)
    assert theirs.tolist() == DATA.T[::-1].tolist()
    assert not np.shares_memory(np.asarray(theirs), x.numpy())


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize("index", [..., (slice(None), slice(None, None, 2)), (1, 2, ...), slice(0)])
def test_dlpack_goes_both_ways(dtype, index):
    ours, theirs = mg.tensor(DATA, dtype)[index], torch.tensor(DATA).to(getattr(torch, dtype))[index]
    torch.testing.assert_close(torch.from_dlpack(ours), theirs, rtol=0, atol=0)
    torch.testing.assert_close(torch.from_dlpack(ours.__dlpack__()), theirs, rtol=0, atol=0)  # without a version
    sources = [theirs, Producer(theirs), Producer(ours)] + ([] if dtype == "bfloat16" else [np.from_dlpack(ours)])
    for source in sources:
        result = mg.array_api.from_dlpack(source)
        assert (result.dtype, result.shape, result.tolist()) == (ours.dtype, ours.shape, theirs.tolist())


class Producer:
    """Speaks DLPack alone, and its first version."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dlpack_import_shares_only_on_request(dtype):
    theirs = torch.zeros(1, dtype=dtype)
    copied, shared = mg.array_api.from_dlpack(theirs), mg.array_api.from_dlpack(theirs, copy=False)
    theirs += 1
    assert (copied.item(), shared.item()) == (0, 1)
    with pytest.raises((RuntimeError, BufferError), match="detach"):
        mg.asarray(theirs.requires_grad_())


@pytest.mark.parametrize("function", [np.atleast_1d, np.atleast_2d])
def test_atleast_gives_an_array_only_where_nothing_is_lost(function):
    for data in DATA[0, 0], DATA[0], DATA:
        x, expected = mg.tensor(data), function(data)
        assert type(function(x)) is np.ndarray
        assert_allclose(function(x), expected, strict=True)
        assert_allclose(mg.jit(lambda x: function(x), strict=True)(x), expected, strict=True)
        assert_allclose(mg.vmap(function)(x[None])[0].numpy(), expected, strict=True)
        assert_allclose(mg.grad(lambda x: (function(x, 1.0)[0] * x).sum())(x).numpy(), 2 * data, strict=True)


def test_dlpack_export_neither_shares_nor_drops_a_gradient():
    with pytest.raises(BufferError, match="copies"):
        np.from_dlpack(mg.ones(2), copy=False)
    with pytest.raises(TypeError, match="gradient"):
        np.from_dlpack(mg.ones(2, requires_grad=True))


def test_numbers_held_as_objects_need_a_dtype():
    mixed = np.array([True, 2, 2.5], object)  # what pandas makes of columns of several types
    assert mg.tensor(mixed, "float32").tolist() == [1, 2, 2.5]
    with pytest.raises(TypeError, match="give a dtype"):
        mg.tensor(mixed)


def test_a_list_of_foreign_arrays_keeps_their_precision():
    class Column:
        def __array__(self, dtype=None, copy=None):
            return np.array([0.1])

    assert mg.tensor([Column(), Column()]).tolist() == [[0.1], [0.1]]


def test_integers_never_turn_into_floats():
    with pytest.raises(OverflowError):
        mg.tensor([[2**63, -1]])


@pytest.mark.parametrize("data", [np.array(["2020"], "datetime64[D]"), np.zeros(2, [("price", "float32")])])
def test_dates_and_records_are_refused_even_with_a_dtype(data):
    with pytest.raises(TypeError, match="booleans and numbers"):
        mg.tensor(data, "float32")


@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16])
def test_dlpack_export_says_that_it_is_a_copy(dtype):
    capsule = mg.ones(2, dtype).__dlpack__(max_version=(1, 0), copy=True)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert ctypes.c_uint64.from_address(address + 24).value == 2  # DLPACK_FLAG_BITMASK_IS_COPIED
