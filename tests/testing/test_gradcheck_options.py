"""`project`, `noise` and `max_evaluations`; the edges of a domain; and findings at any size."""

import numpy as np
import pytest
from testing.rules import check, failure, torch

import minigrad as mg

RNG = np.random.default_rng(0)
X, LONG, WIDE = RNG.normal(size=6), RNG.normal(size=400), RNG.normal(size=(20, 20))
SPD = np.eye(3) + np.outer(X[:3], X[:3])


def symmetric(a):
    return (a + a.T) / 2


def test_project():
    def logdet(a, b):
        return 2 * np.log(np.linalg.cholesky(a).diagonal()).sum() + b @ b

    def rule(factor):
        return lambda g, a, b: (factor * g * np.linalg.inv(a), 2 * g * b)

    assert "project=" in failure(logdet, SPD, X, vjp=rule(1)).message
    assert mg.gradcheck(logdet, SPD, X, vjp=rule(1), project=symmetric)
    failure(logdet, SPD, X, vjp=rule(1.01), project={"a": symmetric})
    assert mg.gradcheck(torch.linalg.cholesky, torch.tensor(SPD), project=symmetric)
    with pytest.raises(ValueError, match="project names 'c'"):
        mg.gradcheck(logdet, SPD, X, vjp=rule(1), project={"c": symmetric})


def test_an_input_that_cannot_move_needs_a_projection():
    def entropy(p):
        assert abs(p.sum() - 1) < 1e-15
        return p @ np.log(p)

    p, options = np.array([0.25, 0.25, 0.5]), {"vjp": lambda g, p: g * np.log(p)}
    assert "project=" in check(entropy, p, **options).message
    assert mg.gradcheck(entropy, p, **options, project=lambda p: p / p.sum())


def test_noise():
    def solve(x):  # z = cos(z) / 2 + x, stopped early
        z = np.zeros_like(x)
        for _ in range(10):
            z = np.cos(z) / 2 + x
        return z

    def rule(factor):
        return lambda g, x: factor * g / (1 + np.sin(solve(x)) / 2)

    failure(solve, X + 1, vjp=rule(1))
    assert mg.gradcheck(solve, X + 1, vjp=rule(1), noise=3e-4)
    failure(solve, X + 1, vjp=rule(1.1), noise=3e-4)


@pytest.mark.parametrize("limit", [1, 5, 20, 60, 200, 5000])
@pytest.mark.parametrize("factor", [1, 1.01])
def test_max_evaluations(limit, factor):
    calls = []
    report = check(
        lambda x: calls.append(0) or np.sin(x), LONG, vjp=lambda g, x: factor * g * np.cos(x), max_evaluations=limit
    )
    assert len(calls) <= limit
    assert report.verdict == ("inconclusive" if limit < 20 else "pass" if factor == 1 else "fail"), report
    if report and limit < 100:
        assert f"at a resolution of {report.resolution:.0e}" in report.message


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("edge", [0, 1])
def test_the_edge_of_a_domain_is_measured_from_inside(dtype, edge):
    def rule(at_edge):
        return lambda g, x: g * np.where(x == edge, at_edge, 1.5 * np.sqrt(x - edge) + 1)

    x = np.array([0, 0.3, 0.7], dtype) + edge
    assert mg.gradcheck(lambda x: (x - edge) ** 1.5 + x, x, vjp=rule(1))
    report = failure(lambda x: (x - edge) ** 1.5 + x, x, vjp=rule(-1000))
    assert (report.index, report.analytic) == ((0,), -1000) and report.numeric == pytest.approx(1, rel=0.05)
    failure(lambda x: (x - edge) ** 1.5 + x, x, vjp=rule(0))


def test_an_infinite_slope_is_inconclusive():
    x = np.array([0, 0.3, 0.7])
    assert check(torch.special.entr, torch.tensor(x)).verdict == "inconclusive"
    assert check(np.sqrt, x, vjp=lambda g, x: np.where(x > 0, g / 2 / np.sqrt(x), 0)).verdict == "inconclusive"


@pytest.mark.parametrize("seed", [0, 10])
def test_dense_jumps_are_no_false_alarm(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-9, 9, (50, 11)), rng.uniform(1, 9, (50, 1))
    b[2] = 0.061
    a, b = torch.tensor(a).float(), torch.tensor(b).float()
    assert mg.gradcheck(torch.fmod, a, b)
    assert mg.gradcheck(lambda a, b: torch.div(a, b, rounding_mode="floor"), a[:, :1], b)


def test_rounding_is_no_false_alarm():
    assert mg.gradcheck(lambda x: torch.round(x, decimals=3), torch.tensor(9 * X))
    x, weight = torch.tensor([[-8.47837], [3.1]])
    assert check(lambda x, w: torch.nn.functional.layer_norm(x, (1,), w), x, weight).verdict != "fail"


@pytest.mark.parametrize(
    ("forward", "backward", "x", "words"),
    [
        (lambda x: (x * WIDE).sum(), lambda g, x: g * WIDE.T, WIDE, "The gradient is transposed"),
        (lambda x: np.tril(x).sum(), lambda g, x: g * (1 + np.eye(20)) / 2, WIDE, "right for symmetric changes"),
        (lambda x: x @ LONG, lambda g, x: g * LONG[::-1], LONG, "in the wrong places"),
        (np.sin, lambda g, x: g * np.cos(x) * (x != 0), LONG * (np.arange(400) != 77), "happens only at 0"),
        (np.sinh, lambda g, x: g * np.cosh(x.clip(-2, 2)), LONG, "where the magnitude is at least 2"),
        (np.exp, lambda g, x: g * np.exp(x) * (x > -2), LONG, "where the value is at most -2"),
        (np.square, lambda g, x: g * x, LONG, "0.5 times what it should be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hints_hold_for_large_inputs(forward, backward, x, words):
    assert words in failure(lambda x: forward(x), x, vjp=backward).message


@pytest.mark.parametrize("seed", range(2))
def test_quoted_values_keep_their_sign(seed):
    x = np.arange(3.0)
    kink = failure(np.abs, x, vjp=lambda g, x: g * np.where(x == 0, -2, np.sign(x)), seed=seed)
    assert (kink.analytic, kink.numeric) == (-2, -1)
    smooth = failure(lambda x: -np.exp(x).sum(), x, vjp=lambda g, x: -2 * g * np.exp(x), seed=seed)
    assert smooth.analytic == pytest.approx(2 * smooth.numeric) and smooth.numeric < 0
    infinite = failure(np.negative, x, vjp=lambda g, x: np.where(x == 0, -np.inf * g, -g), seed=seed)
    assert (infinite.analytic, infinite.numeric) == (-np.inf, pytest.approx(-1))
