"""What the table of cases cannot show of arranging, searching and scattering: special values, costs and errors."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal
from stand_in import StandIn

import minigrad as mg

NAN, INF = np.nan, np.inf


def leaf(data, dtype=None):
    return mg.tensor(data, dtype, requires_grad=True)


def slopes(y, *inputs):
    return [grad.tolist() for grad in mg.gradients(y.sum(), inputs)]


@given(
    hnp.array_shapes(min_dims=2, max_dims=2, max_side=4),
    hnp.arrays(int, st.sampled_from([(), (1,), (2,), (1, 2), (2, 1), (2, 2)]), elements=st.integers(0, 9)),
    st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]),
    st.sampled_from([-1, (-1, -2), ((-1,), (-2,)), ((-1, -2), (-3, -4)), -2.5]),
)
def test_pad(shape, widths, mode, fill):
    x = np.arange(np.prod(shape)).reshape(shape)
    options = {"constant_values": fill} if mode == "constant" else {}
    assert_array_equal(
        mg.pad(x, widths.tolist(), mode, **options).numpy(), np.pad(x, widths, mode, **options), strict=True
    )


def test_pad_widths_by_axis():
    assert mg.pad(mg.ones((1, 1, 1)), {-1: (1, 2), 0: 1}).shape == (3, 1, 4)


NEW_ARRAYS = {
    "repeat": lambda x: np.repeat(x, 1, 0),
    "tile": lambda x: np.tile(x, 1),
    "roll": lambda x: np.roll(x, 0),
    "pad": lambda x: np.pad(x, 0),
    "meshgrid": lambda x: np.meshgrid(x, x)[0],
    "hstack": lambda x: np.hstack([x]),
    "diag": np.diag,
    "tril": np.tril,
    "unique": np.unique,
    "diff": lambda x: np.diff(x, 2, prepend=0),
}


@pytest.mark.parametrize("name", NEW_ARRAYS)
@pytest.mark.parametrize("dtype", ["uint8", "float16", ml_dtypes.bfloat16])
def test_small_types_are_kept_and_new_arrays_can_be_written(name, dtype):
    x = mg.tensor([1, 3, 7], dtype)
    y = NEW_ARRAYS[name](x)
    assert (y.dtype, y.tolist()) == (dtype, NEW_ARRAYS[name](np.array([1, 3, 7])).tolist())
    y[0] = 9
    assert (y[0] == 9).all()
    assert x.tolist() == [1, 3, 7]


BROADCASTS = {
    "repeat of a repeated axis": lambda x: np.repeat(x, 2, 0),
    "repeat of another axis": lambda x: np.repeat(x, 2, 1),
    "repeat by element": lambda x: np.repeat(x, [2, 0, 1, 1], 1),
    "tile": lambda x: np.tile(x, (2, 3)),
    "split": lambda x: np.split(x, 2, 1)[1],
    "diff": np.diff,
    "meshgrid": lambda x: np.meshgrid(x[0, :1], x[:, 1])[0],
}


@pytest.mark.parametrize("name", BROADCASTS)
def test_a_large_broadcast_stays_one(name, allocated):
    x, results = mg.broadcast_to(mg.arange(4.0), (10**5, 4)), []
    assert allocated(lambda: results.append(BROADCASTS[name](x))) < 10**5
    assert_array_equal(results[0].numpy(), BROADCASTS[name](x.numpy()), strict=True)


@given(st.lists(st.booleans(), min_size=5, max_size=5), st.permutations([2, 3, 1, 40, 100]), st.data())
def test_any_reshape_of_a_large_broadcast(repeated, sizes, data):
    part = [1 if repeat else size for repeat, size in zip(repeated, sizes)]
    x = np.broadcast_to(np.arange(np.prod(part)).reshape(part), sizes)
    shape = [*data.draw(st.permutations([2, 1, 3, 40]))[: data.draw(st.integers(0, 4))], -1]
    assert_array_equal(mg.tensor(x).reshape(shape).numpy(), x.reshape(shape), strict=True)


def test_elements_that_are_left_out_contribute_zero():
    x = leaf([[4.0, -1.0], [NAN, 1.0]])
    for y in mg.diag(mg.sqrt(x)), mg.triu(mg.tril(mg.sqrt(x))), mg.cond_take(x, mg.sqrt(x), mode="gt").values:
        assert slopes(y, x) == [[[0.25, 0], [0, 0.5]]]
    assert mg.diag([INF, 1]).tolist() == [[INF, 0], [0, 1]]


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_unique_with_nan_and_repeats(dtype):
    x = leaf([2, NAN, 1, 2, NAN], dtype)
    values, counts = mg.unique(x, return_counts=True)
    assert_array_equal(values.tolist(), [1, 2, NAN])
    assert (counts.tolist(), slopes(values, x)) == ([1, 2, 2], [[1, 1, 1, 0, 0]])


def test_searchsorted_compares_exactly():
    assert mg.searchsorted([2**24, 2**24 + 1], mg.tensor([2.0**24]), "right").tolist() == [1]
    assert mg.searchsorted(mg.tensor([1, 200], "uint8"), 300).item() == 2
    assert mg.searchsorted(mg.tensor([1, 200], "uint64"), [-1, 300]).tolist() == [0, 2]
    assert mg.searchsorted(mg.tensor([0.1, 0.2], "float64"), [0.1, NAN]).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("xp", "fp"),
    [
        ([1], [5]),
        ([0, 1, 1, 3], [1, 2, 7, 0]),
        ([0, 0, 3, 3], [1, 2, 7, 0]),
        ([0, 1, 2, 3], [1, INF, INF, 0]),
        ([0, 3], [-3e38, 3e38]),
    ],
)
def test_interp_at_jumps_and_extremes(xp, fp):
    x = np.arange(-1, 4.5, 0.5, np.float32)
    assert_allclose(mg.interp(x, xp, fp).numpy(), np.interp(x, xp, fp), rtol=1e-6)


def test_interp_at_knots_and_beyond():
    x, xp, fp = leaf([-INF, 0, 1, 3, 4]), leaf([0.0, 1, 3]), leaf([0.0, 2, 10])
    assert slopes(mg.interp(x, xp, fp), x, xp, fp) == [[0, 2, 4, 4, 0], [-2, -4, -4], [2, 1, 2]]
    assert mg.isnan(mg.interp(NAN, xp, fp))
    assert mg.interp([10**12 + 1], [10**12, 10**12 + 4], mg.tensor([0.0, 1.0])).tolist() == [0.25]


def test_cond_take_near_a_value():
    def found(mask, mode="eq", **options):
        return mg.cond_take(mask, mask, mode=mode, **options).indices.tolist()

    assert found([0, 5e-7, -2e-6, NAN]) == [0, 1]
    assert found([0, 5e-7, -2e-6, NAN], "ne") == [2, 3]
    assert found([INF, 1], value=INF) == [0]
    assert found(np.array([3, 4, 6, 255], "uint8"), value=5, eps=2) == [1, 2]
    assert found(np.array([-128, 127], "int8"), value=127, eps=2) == [1]
    assert found([2**60, 2**60 + 1], value=2**60) == [0]
    assert [part.shape for part in mg.cond_take([[False]], [[1.0]])] == [(0,), (0,)]


@pytest.mark.parametrize("place", [np.array, StandIn])
@pytest.mark.usefixtures("stand_in_cupy")
def test_scatter_at_repeated_indices(place):
    x, values = leaf(place([5.0, 0, 1])), leaf(place([5.0, 5, 3, 2]))
    last, largest = (scatter(x, [0, -3, 1, 1], values, 0) for scatter in (mg.scatter, mg.scatter_max))
    assert (last.tolist(), slopes(last, x, values)) == ([5, 2, 1], [[0, 0, 1], [0, 1, 0, 1]])
    assert (largest.tolist(), slopes(3 * largest, x, values)) == ([5, 3, 1], [[1, 0, 3], [1, 1, 3, 0]])


def test_scatter_max_passes_on_nan():
    x, values = leaf([0.0, NAN]), leaf([NAN, 1, 2])
    y = mg.scatter_max(x, [0, 0, 1], values, 0)
    assert (mg.isnan(y).tolist(), slopes(y, x, values)) == ([True, True], [[0, 1], [1, 0, 0]])


@pytest.mark.parametrize(("dtype", "count"), [("float32", 10**6), ("float16", 5000), (ml_dtypes.bfloat16, 1024)])
def test_scatter_add_keeps_every_term(dtype, count):
    term = mg.tensor(0.1, dtype)
    total = mg.scatter_add(mg.zeros(2, dtype), np.ones(count, int), term, 0)
    assert total.tolist() == mg.tensor([0, count * term.item()], dtype).tolist()


@pytest.mark.parametrize("scatter", [mg.scatter, mg.scatter_add, mg.scatter_max])
def test_scatter_of_nothing_and_out_of_range(scatter):
    x = leaf([[1.0, 2.0]])
    for axis in 0, 1:
        y = scatter(x, [], [], axis)
        assert (y.tolist(), slopes(y, x)) == ([[1, 2]], [[[1, 1]]])
    for wrong in 2, -3:
        with pytest.raises(IndexError, match=f"{scatter.__name__}: index {wrong} is out of range"):
            scatter(x, [[0, wrong]], 1, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda i: mg.one_hot(i, 3),
        lambda i: mg.scatter_add(mg.zeros(3), i, 1, 0),
        lambda i: mg.repeat(mg.zeros(2), i),
        lambda i: mg.interp(0.5, i, [1, 2]),
    ],
)
def test_jit_checks_values_even_of_an_unused_result(call):
    compiled = mg.jit(lambda i: (call(i), i + 1)[1], strict=True)
    assert compiled(mg.tensor([0, 2])).tolist() == [1, 3]
    with pytest.raises((IndexError, ValueError), match=r"one_hot|scatter_add|repeat|interp"):
        compiled(mg.tensor([3, -1]))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: mg.jit(f, strict=True)])
def test_check_non_finite_scales_leaves_and_gradients(wrap):
    w, unused = leaf([8.0, 16.0]), leaf(1.0)
    check = wrap(lambda scale: mg.check_non_finite([w, w.grad, unused.grad, w], scale))
    for second, scale, found in (4, 0.5, False), (INF, 0.25, True), (NAN, 0.5, True), (4, 2.0, False):
        w.grad, before = mg.tensor([2.0, second]), w.numpy()
        assert check(scale).item() is found
        assert_array_equal(w.grad.numpy(), [2 * scale, second * scale])
        assert_array_equal(w.numpy(), before * scale)
        assert (w.is_leaf, w.requires_grad, w.grad.requires_grad) == (True, True, False)


def test_check_non_finite_looks_before_it_scales():
    x = mg.tensor([2**-10, 2], "float16")
    assert not mg.check_non_finite(x, 2.0**16)
    assert (x.tolist(), x.dtype) == ([64, INF], np.float16)
    assert mg.check_non_finite([]).item() is False
    with pytest.raises(TypeError, match=r"check_non_finite.*int64"):
        mg.check_non_finite([x, mg.arange(2)], 0.5)
    assert x[0] == 64


def test_linspace_between_tensors():
    start, stop = leaf(0.1), leaf(0.7)
    points = mg.linspace(start, stop, 5)
    assert (points[0], points[-1]) == (start, stop)
    assert slopes(points[1], start, stop) == [0.75, 0.25]
    assert mg.linspace(start, stop, 1).tolist() == [start.item()]
    assert mg.linspace(mg.tensor(-3), 4, 4, dtype="int32").tolist() == np.linspace(-3, 4, 4, dtype="int32").tolist()


def test_numpy_asks_about_tensors():
    x = mg.ones((2, 3), "float16")
    assert (np.empty_like(x).shape, np.empty_like(x).dtype, type(np.empty_like(x))) == ((2, 3), np.float16, mg.Tensor)
    assert [np.result_type(x, other) for other in (2.0, mg.arange(2), np.float64)] == ["float16", "float16", "float64"]


ERRORS = [
    (lambda x: mg.split(x, 2, 1), ValueError, r"split.*\(2, 3\).*array_split"),
    (lambda x: mg.array_split(x, 0), ValueError, "array_split.*0"),
    (lambda x: mg.unstack(x, axis=2), mg.AxisError, "unstack"),
    (lambda x: mg.repeat(x, -1), ValueError, "repeat.*-1"),
    (lambda x: mg.repeat(x, 1.5), TypeError, "repeat.*integers"),
    (lambda x: mg.repeat(x, [1, 2], 1), ValueError, r"repeat.*\(2,\).*3"),
    (lambda x: mg.tile(x, -1), ValueError, "tile.*negative"),
    (lambda x: mg.roll(x, (1, 2, 3), (0, 1)), ValueError, "roll.*length"),
    (lambda x: mg.pad(x, -1), ValueError, "pad.*negative"),
    (lambda x: mg.pad(x, 0.5), TypeError, "pad.*integers"),
    (lambda x: mg.pad(x, (1, 1, 1, 1)), ValueError, r"pad_width.*\(4,\)"),
    (lambda x: mg.pad(x, 1, "mean"), ValueError, "pad.*'mean'"),
    (lambda x: mg.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values.*'edge'"),
    (lambda x: mg.pad(x[:, :0], 1, "wrap"), ValueError, "pad: axis 1"),
    (lambda x: mg.diag(x[None]), ValueError, r"diag.*\(1, 2, 3\)"),
    (lambda x: mg.diagonal(x, 0, 1, -1), mg.AxisError, "diagonal.*repeated"),
    (lambda x: mg.diff(x, -1), ValueError, "diff.*-1"),
    (lambda x: mg.meshgrid(x, indexing="yx"), ValueError, "meshgrid.*'yx'"),
    (lambda x: mg.searchsorted(x, 1), ValueError, r"searchsorted.*\(2, 3\)"),
    (lambda x: mg.searchsorted(x[0], 1, "middle"), ValueError, "searchsorted.*'middle'"),
    (lambda x: mg.interp(x, [0, 1], [1]), ValueError, r"interp.*\(2,\) and \(1,\)"),
    (lambda x: mg.interp(x, [1, 0], [1, 2]), ValueError, "interp.*increasing"),
    (lambda x: mg.one_hot([0, -1], 3), IndexError, "one_hot.*-1"),
    (lambda x: mg.one_hot(x, 3), IndexError, "one_hot.*float32"),
    (lambda x: mg.cond_take(x[0] > 0, x), ValueError, r"cond_take.*\(3,\).*\(2, 3\)"),
    (lambda x: mg.cond_take(x, x), TypeError, "cond_take.*mode"),
    (lambda x: mg.cond_take(x, x, mode="near"), ValueError, "cond_take.*'near'"),
    (lambda x: mg.scatter(x, [[0, 1]], x, 1), ValueError, r"scatter.*\(1, 2\) and \(2, 3\)"),
    (lambda x: mg.scatter(x, [[[0]]], 1, 1), ValueError, "scatter.*more axes"),
]


@pytest.mark.parametrize(("call", "error", "message"), ERRORS)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(mg.ones((2, 3)))


@pytest.mark.parametrize("axes", [(0, 1), (-2, -1), (0, -1), (-2, 1)])
@pytest.mark.parametrize("run", [lambda f: f, mg.jit, lambda f: lambda x: mg.vmap(f)(x[None])[0]])
def test_a_transpose_that_could_mean_either_is_refused(axes, run):
    x = np.arange(6.0).reshape(2, 3)
    with pytest.raises(mg.AxisError, match=r"x\.swapaxes\(.*x\.transpose\(\("):
        run(lambda x: x.transpose(*axes))(mg.tensor(x))
    assert run(lambda x: x.transpose(axes))(mg.tensor(x)).tolist() == x.tolist()
    assert run(lambda x: x.transpose(*axes[::-1]))(mg.tensor(x)).tolist() == x.T.tolist()
