"""Ops that a user writes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import minigrad as mg


class Softplus(mg.Op):
    beta: float = 1.0

    def forward(self, x):
        return np.logaddexp(0, self.beta * x) / self.beta

    def backward(self, grad, out, x):
        return grad / (1 + np.exp(-self.beta * x))


class Extremes(mg.Op):
    def forward(self, x, scale):
        return x.min() * scale, x.max() * scale, x.argmax()

    def backward(self, grad, out, x, scale):
        assert grad[2] is None
        return scale * (grad[0] * (x == x.min()) + grad[1] * (x == x.max())), None


def custom(forward=lambda x: 2 * x, backward=lambda grad, x: 2 * grad):
    methods = {"forward": lambda self, x: forward(x), "backward": lambda self, grad, out, x: backward(grad, x)}
    return type("Mine", (mg.Op,), methods)()


@pytest.fixture
def x():
    return mg.tensor([-1.0, 0.5, 2.0], "float64", requires_grad=True)


def test_values_and_two_derivatives(x):
    y = Softplus(beta=2.0)(x)
    (first,) = mg.gradients(y.sum(), x, create_graph=True)
    (second,) = mg.gradients(first.sum(), x)
    slope = special.expit(2 * x.numpy())
    assert_allclose([y.numpy(), first.numpy(), second.numpy()], [-np.log1p(-slope) / 2, slope, 2 * slope * (1 - slope)])


def test_settings():
    assert (repr(Softplus()), Softplus(3.0).beta) == ("Softplus(beta=1.0)", 3.0)
    with pytest.raises(TypeError, match=r"Softplus.*gamma"):
        Softplus(gamma=1)


@pytest.mark.parametrize("create_graph", [False, True])
def test_several_inputs_and_outputs(x, create_graph):
    scale = mg.tensor(3.0, requires_grad=True)
    low, high, place = Extremes()(x, scale)
    assert (low.item(), high.item(), place.item(), place.requires_grad) == (-3, 6, 2, False)
    for_x, for_scale = mg.gradients(high, [x, scale], create_graph=create_graph)
    assert (for_x.tolist(), for_scale) == ([0, 0, 3], None)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("digamma", [special.digamma, lambda x: np.array([special.digamma(float(item)) for item in x])])
def test_a_rule_in_scipy_has_a_first_derivative_only(x, digamma, create_graph):
    op = custom(special.gammaln, lambda grad, x: grad * digamma(x))
    (first,) = mg.gradients(op(x + 2).sum(), x, create_graph=create_graph)
    assert_allclose(first.numpy(), special.digamma([1, 2.5, 4]))
    if create_graph:
        with pytest.raises(NotImplementedError, match="Mine has no second derivative"):
            first.sum().backward()


def test_a_buffer_that_the_op_keeps_is_not_the_result(x):
    buffer = np.zeros(3)
    op = custom(lambda x: np.multiply(x, 2, out=buffer))
    first, _ = op(x), op(-x)
    assert first.tolist() == [-2, 1, 4]


@pytest.mark.parametrize(
    ("op", "error", "message"),
    [
        (custom(forward=lambda x: x.__imul__(2)), ValueError, "writes into"),
        (custom(forward=lambda x: None), TypeError, "must return an array"),
        (custom(backward=lambda grad, x: grad.__imul__(2)), ValueError, "writes into"),
        (custom(backward=lambda grad, x: x.__setitem__(0, 9)), ValueError, "writes into"),
        (custom(backward=lambda grad, x: (grad, grad)), ValueError, "2 gradients for 1 inputs"),
        (custom(backward=lambda grad, x: grad[:2]), ValueError, r"shape \(2,\)"),
        (custom(backward=lambda grad, x: grad > 0), TypeError, "bool"),
    ],
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_broken_op_is_named(x, op, error, message, create_graph):
    seed = mg.ones_like(x)
    with pytest.raises(error, match=f"Mine.*{message}"):
        op(x).backward(seed, create_graph=create_graph)
    assert (x.tolist(), seed.tolist()) == ([-1, 0.5, 2], [1, 1, 1])
