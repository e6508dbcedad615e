"""Second derivatives at kinks: true or NaN, and untouched by a kink that they do not need."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.linalg import norm
from minigrad.nn import functional as F


def by_rows(f):
    """The Hessian from plain backward passes, which run on arrays."""

    def hessian(x):
        x = mg.tensor(x, requires_grad=True)
        (first,) = mg.gradients(f(x), x, create_graph=True)
        return mg.stack([mg.gradients(each, x, retain_graph=True, zeros=True)[0] for each in first])

    return hessian


def along(f, direction):
    return lambda x: mg.jvp(f, (x,), (direction,))[1]


def forward_gradient(f):
    return lambda x: mg.stack([along(f, row)(x) for row in mg.eye(len(x))])


def jvp_twice(f):
    return forward_gradient(forward_gradient(f))


def compiled(f, way=mg.hessian):
    hessian = mg.jit(way(f), strict=True)
    return lambda x: (hessian(x + 0.25), hessian(x))[1]  # traced away from the kink


WAYS = {
    "hessian": mg.hessian,
    "backward": by_rows,
    "jit": compiled,
    "of jit": lambda f: mg.hessian(mg.jit(f)),
    "checkpoint": lambda f: by_rows(lambda x: mg.checkpoint(f, x)),
    "vmap": lambda f: lambda x: mg.vmap(mg.hessian(f))(mg.stack([x + 0.25, x]))[1],
    "jvp": lambda f: lambda x: mg.stack([mg.jvp(mg.grad(f), (x,), (row,))[1] for row in mg.eye(len(x))]),
    "of jvp": lambda f: lambda x: mg.stack([mg.grad(along(f, row))(x) for row in mg.eye(len(x))]),
    "jvp of jvp": jvp_twice,
    "jit of jvp": lambda f: compiled(f, lambda f: mg.jacobian(forward_gradient(f))),
    "jit of jvp of jvp": lambda f: compiled(f, jvp_twice),
}
every_way = pytest.mark.parametrize("hessian", WAYS.values(), ids=WAYS)
EYE = np.eye(2)
SMOOTH = {
    "norm": (lambda x: norm(x) ** 2, 2 * EYE),
    "gaussian": (lambda x: mg.exp(-(norm(x) ** 2)), -2 * EYE),
    "two norms": (lambda x: norm(x) * norm(-x), 2 * EYE),
    "cosine": (lambda x: mg.cos(norm(x)), -EYE),
    "3-norm": (lambda x: norm(x, 3) ** 2, np.nan),
    "1-norm": (lambda x: norm(x[:1], 1) ** 2 + norm(x[1:], np.inf) ** 2, 2 * EYE),
    "difference": (lambda x: norm(x[:1] - x[1:]) ** 2, 4 * EYE - 2),
    "hypot": (lambda x: mg.hypot(x[0], x[1]) ** 2, 2 * EYE),
    "std": (lambda x: x.std() ** 2, EYE - 0.5),
    "abs": (lambda x: (abs(x) ** 2).sum(), 2 * EYE),
    "copysign": (lambda x: (mg.copysign(x, -1) ** 2).sum(), 2 * EYE),
    "sqrt": (lambda x: mg.sqrt(x @ x) ** 2, 2 * EYE),
    "root": (lambda x: ((x @ x) ** 0.5) ** 2, 2 * EYE),
    "arccos": (lambda x: (mg.arccos(mg.cos(x)) ** 2).sum(), 2 * EYE),
    "distance": (lambda x: F.pairwise_distance(x, 0 * x, eps=0) ** 2, 2 * EYE),
    "softplus": (lambda x: (mg.maximum(x, 0) + mg.log1p(mg.exp(-abs(x)))).sum(), EYE / 4),
    "svdvals": (lambda x: (mg.linalg.svdvals(x[:, None, None]) ** 2).sum(), 2 * EYE),
    "svd": (lambda x: (mg.linalg.svd(x[:, None, None]).S ** 2).sum(), 2 * EYE),
}


@every_way
@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.sampled(6)
def test_a_hessian_through_a_kink_is_true_or_nan(name, hessian):
    f, expected = SMOOTH[name]
    found = hessian(f)(mg.zeros(2)).numpy()
    assert (np.isnan(found) | np.isclose(found, expected) | (np.isnan(expected) & (EYE == 0))).all()
    assert_array_equal(mg.grad(f)(mg.zeros(2)).numpy(), 0.5 if name == "softplus" else 0)


def lengths(x):
    return norm(x[:, None], axis=1)


AT_0_AND_2 = {
    "indexed": (lambda x: (lengths(x) ** 2)[1], [[0, 0], [0, 2]]),
    "chosen": (lambda x: mg.where(x > 1, mg.sqrt(x) ** 4, 0).sum(), [[0, 0], [0, 2]]),
    "masked": (lambda x: (abs(x) ** 2 @ mg.tensor([0.0, 1])) ** 2, [[0, 0], [0, 48]]),
    "flat": (lambda x: (lengths(x) ** 4).sum(), [[0, 0], [0, 48]]),
    "linear": (lambda x: abs(x).sum() + x @ x, 2 * EYE),
    "pairs": (lambda x: (norm((x[:, None] - x)[..., None], axis=2) ** 2).sum(), 8 * EYE - 4),
    "relu": (lambda x: (mg.relu(x) ** 2).sum() + norm(mg.relu(-x)) ** 2, [[0, 0], [0, 2]]),
    "normalize": (lambda x: (mg.normalize(x[:1], eps=1) ** 2).sum(), [[2, 0], [0, 0]]),
    "huber": (lambda x: F.smooth_l1_loss(x, mg.zeros(2), reduction="sum"), [[1, 0], [0, 0]]),
}


@every_way
@pytest.mark.parametrize("name", AT_0_AND_2)
@pytest.mark.sampled(6)
def test_a_kink_that_is_not_needed_spoils_nothing(name, hessian):
    f, expected = AT_0_AND_2[name]
    assert_allclose(hessian(f)(mg.tensor([0.0, 2])).numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("f", [lambda x: (abs(x[0]) - abs(x[1])) ** 2, lambda x: F.softmax(abs(x), -1)[0] ** 2])
def test_kinks_do_not_cancel(f):
    x, v = mg.zeros(2), mg.ones(2)
    assert mg.isnan(mg.grad(along(f, v))(x)).all() and mg.isnan(along(mg.grad(f), v)(x)).all()


def test_an_unused_element_of_a_jvp_spoils_nothing():
    slopes = along(lambda x: abs(x) ** 2, mg.ones(2))
    assert_array_equal(mg.jacobian(slopes)(mg.tensor([0.0, 2])).numpy(), [[np.nan, 0], [0, 2]])


def test_a_jvp_keeps_the_slope_of_zero():
    assert mg.jvp(lambda x: F.softmax(abs(x), -1) + norm(x) ** 2, (mg.zeros(2),), (mg.arange(2.0),))[1].tolist() == [
        0,
        0,
    ]


@pytest.mark.parametrize("run", [lambda f: f, lambda f: mg.jit(f, strict=True)], ids=["eager", "jit"])
def test_the_gradient_penalty_of_a_network_with_dead_units(run):
    def penalty(w, x):
        slopes = mg.grad(lambda x: (norm(mg.relu(x @ w), axis=1) ** 2).sum())(x)
        return ((norm(slopes, axis=1) - 1) ** 2).sum()

    # The second example leaves no unit alive. For the first, the slopes are 2 * (w[0, 0] + w[1, 0]) * w[:, 0].
    found = run(mg.grad(penalty))(mg.tensor([[1.0, -1], [0, -1]]), mg.tensor([[1.0, 1], [-1, 2]]))
    assert_allclose(found.numpy(), [[8, 0], [4, 0]])
