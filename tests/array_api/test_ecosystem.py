"""einops, pandas and matplotlib with tensors."""

import einops.array_api
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg

DATA = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4))


def test_einops():
    def chain(x):
        x = einops.array_api.repeat(einops.array_api.rearrange(x, "a (b c) -> c a b", c=2), "c a b -> a (b n) c", n=2)
        packed, shapes = einops.array_api.pack([x, einops.array_api.reduce(x, "a b c -> a c", "max")], "a *")
        return einops.array_api.unpack(packed * packed, shapes, "a *")[1] + x.sum(axis=1)

    assert_allclose(chain(mg.tensor(DATA)), chain(DATA), strict=True)
    assert mg.gradcheck(chain, mg.tensor(DATA))
    assert_array_equal(einops.array_api.asnumpy(mg.tensor(DATA)), DATA)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (pd.Series([1.5, 2], dtype="float32"), np.float32([1.5, 2])),
        (pd.Series([1, 2**62 + 1], dtype="Int64"), [1, 2**62 + 1]),
        (pd.Series([True, None], dtype="boolean"), [1, np.nan]),
        (pd.DataFrame({"a": [1, 2], "b": [0.1, 0.2]}), [[1, 0.1], [2, 0.2]]),
        (pd.DataFrame({"a": [True, False], "b": [3, 4]}), [[1, 3], [0, 4]]),
        (pd.DataFrame({"a": [1, None], "b": [0.1, 0.2]}).convert_dtypes(), [[1, 0.1], [np.nan, 0.2]]),
    ],
)
def test_pandas_goes_in(data, expected):
    assert_array_equal(mg.tensor(data).numpy(), expected, strict=True)
    assert_array_equal(mg.tensor(data, mg.float32).numpy(), np.float32(expected), strict=True)


def test_pandas_data_that_a_tensor_cannot_hold():
    with pytest.raises(ValueError, match="fillna"):
        mg.tensor(pd.Series([1, None], dtype="Int64"), mg.int64)
    with pytest.raises(TypeError, match="booleans and numbers"):
        mg.tensor(pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}))


def test_a_series_times_a_tensor_keeps_the_gradient():
    assert mg.grad(lambda x: (pd.Series([2.0, 3.0]) * x).sum())(mg.ones(2)).tolist() == [2, 3]


def test_matplotlib_plots_what_needs_no_gradient():
    axes, x = Figure().add_subplot(), mg.tensor(DATA)
    assert_array_equal(axes.plot(x[0], x[1])[0].get_xydata(), DATA[:2].T)
    assert_array_equal(axes.scatter(x[0], x[1], c=x[2]).get_offsets(), DATA[:2].T)
    assert_array_equal(axes.imshow(x).get_array(), DATA)
    assert_array_equal(axes.hist(x.ravel())[0], np.histogram(DATA)[0])
    assert [bar.get_height() for bar in axes.bar(range(4), x[0])] == DATA[0].tolist()
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        axes.imshow(x.requires_grad_())
