"""The methods of a custom op compute as NumPy does, whether they are traced or called back."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.core.interpreter import run
from minigrad.transforms.freezing import verdict_on

TIMES = 1_700_000_000 + np.arange(12).reshape(3, 4) ** 2
FLOATS = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
INPUTS = [TIMES, FLOATS, FLOATS.astype(float) / 3, (TIMES % 7).astype("uint8"), FLOATS > 0, FLOATS.astype("float16")]


def through_a_row(x):
    y = np.zeros_like(x, float)
    row, column = y[0], y[:, 1]
    row += 1
    y[1:][::-1][0] = x[2]
    column *= 3
    y[0, 0] += 0.1
    return y, row, column


def with_out(x):
    y = np.ones_like(x, float)
    np.multiply(x, 2, out=y)
    np.sqrt(abs(y[0]), out=y[1])
    np.divide(1, x, out=y, where=x % 2 > 0)
    np.cumsum(y[0], out=y[2])
    return y


def scalars_are_immutable(x):
    y = x.copy()
    first = total = y[0, 0]
    total += 0.5
    y[0, 0] = 0
    return first, total, y


def copies_are_apart(x):
    y = x + x
    picked, flat, same = y[[0, 1]], y.flatten(), y
    picked[0] = flat[0] = 0
    same *= y[0, 1] > 0
    return y, picked, flat


def a_constant_changes(x):
    scale = np.ones(4)
    before = x * scale
    scale[0] = 5
    return before, x * scale, mg.multiply(x, scale)


def scattered(x):
    y = np.zeros_like(x, float)
    np.add.at(y, x.argmax(0), x[0])
    y[y > 1] = -1
    y.sort(0)
    return y


def writes_to_a_reshape(x):
    y = x + x
    y.reshape(-1)[0] = 0
    return y


def writes_under_a_transpose(x):
    y = x + x
    transposed = y.T
    y[0] = 0
    return transposed


def fills_an_array(x):
    y = np.zeros(x.shape)
    y += x
    return y


def catches(x):
    try:
        return np.linalg.cholesky(x[:, :3] * -1.0)
    except np.linalg.LinAlgError:
        return np.zeros_like(x[:, :3] * -1.0)


def catches_everything(x):
    try:
        return x * float(x[0, 1])
    except Exception:
        return x


TRACED = [
    *(through_a_row, with_out, scalars_are_immutable, copies_are_apart, a_constant_changes, scattered),
    lambda x: (x - x.mean(), x / 3, x * 0.1, x + 1, x.std(0), np.var(x, 1, ddof=1), x.sum(), x.cumsum(1)),
    lambda x: (x * np.float64(0.1), x * np.sqrt(2), x + np.int64(1), x * np.arange(4), x * [0.1, 0.2, 0.3, 0.4]),
    lambda x: (x.astype("float32") * x.sum(dtype=float), x > 1_700_000_000.5, np.add(x, 1, dtype=float), x // 2),
    lambda x: (np.log1p(abs(x) * 1.0), np.hypot(x, 0.1), np.maximum(x, 0.1), np.maximum.reduce(x), x % 3),
    lambda x: (np.where(x > 1, 0.1, 0.2), np.where(x, x, 0.1), np.where(x > 0, 1, 0), np.clip(x, 0.1, 1.7e9 + 5)),
    lambda x: (x @ np.ones(4), np.dot(x, [0.1] * 4), np.einsum("ij,j", x, FLOATS[0]), np.linalg.norm(x, axis=0)),
    lambda x: (np.concatenate([x, FLOATS]), np.stack([x, TIMES]), np.append(x, 0.1), np.outer(x[0], FLOATS[0])),
    lambda x: (np.median(x, 0), np.average(x, 0, [0.1, 0.2, 0.3]), np.interp(x, [0.0, 2e9], [0.1, 7.0])),
    lambda x: (np.isclose(x, x[0, 0], 1e-9), np.searchsorted(np.sort(x[0]), 1.7e9 + 0.5), x.argmax(1)),
    lambda x: (x.reshape(2, -1).T, np.pad(x, 1), np.roll(x, 1, 0), *np.split(x, 2, 1), np.flip(x), x[..., None]),
    lambda x: (np.take_along_axis(x, np.argmax(x, 1, keepdims=True), 1), x[x[0].argmax() % 3], np.tril(x)),
    lambda x: (sum(row * 0.1 for row in x), np.full_like(x, 0.1, np.result_type(x, 0.1)), len(x), 0.1),
    lambda x: tuple(np.broadcast_arrays(x, 0.1)),
    lambda x: x * (2 if isinstance(x, np.ndarray) and isinstance(x.sum(), np.generic) else 3),
]
CALLED_BACK = [
    *(writes_to_a_reshape, writes_under_a_transpose, fills_an_array, catches, catches_everything),
    lambda x: x[x > 0].sum(),
    lambda x: x * (2 if type(x) is np.ndarray else 3),
    lambda x: x.ravel("K"),
    lambda x: np.asarray(x) * 2,
]


class Applied(mg.Op):
    function: object

    def forward(self, x):
        return self.function(x)


def parts(results):
    return [np.asarray(part) for part in (results if type(results) is tuple else [results])]


@pytest.mark.parametrize("function", TRACED)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_traced_method_gives_numpys_types_and_values(function):
    for x in INPUTS:
        verdict = verdict_on(Applied(function), [x])
        assert verdict.frozen, (x.dtype, verdict.obstacle)
        for found, expected in zip(run(verdict.frozen.graph, [x]), parts(function(x)), strict=True):
            rounding = 4 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
            assert_allclose(found, expected, rounding, rounding, strict=True, err_msg=str(x.dtype))


@pytest.mark.parametrize("function", CALLED_BACK)
def test_what_tensors_cannot_match_is_called_back(function):
    op, x = Applied(function), FLOATS.astype(float)
    assert verdict_on(op, [x]).obstacle
    assert_allclose(mg.vmap(op)(x[None])[0].numpy(), function(x), strict=True)
