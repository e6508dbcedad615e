"""Cross-entropy, against PyTorch and finite differences."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F

INF = float("inf")
# The first takes the fused path, the others the general one.
PATHS = [{}, {"reduction": "sum"}, {"weight": [1.0, 1.0, 1.0]}]


def loss_and_gradient(logits, target, **options):
    x = mg.tensor(logits, requires_grad=True)
    loss = F.cross_entropy(x, target, **options)
    loss.sum().backward()
    return loss.numpy(), x.grad.numpy()


@pytest.mark.parametrize("shape", [(4,), (6, 4), (2, 9), (3, 4, 5), (2, 4, 3, 2)])
@pytest.mark.parametrize("kind", ["labels", "ignored", "ignored class", "probabilities"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
def test_values_and_gradients_are_pytorchs(shape, kind, weighted, reduction, label_smoothing):
    rng, axis = np.random.default_rng(0), min(1, len(shape) - 1)
    logits, weight = 3 * rng.normal(size=shape), rng.uniform(0.5, 2, shape[axis])
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    if kind == "probabilities":
        target = rng.uniform(size=shape)
    else:
        target = np.asarray(rng.integers(shape[axis], size=np.delete(shape, axis)))
        target.flat[0] = 0
        target.flat[1::3] = {"labels": 1, "ignored": -100, "ignored class": 2}[kind]
        options["ignore_index"] = 2 if kind == "ignored class" else -100

    results = []
    for lib in (mg, torch):
        x, y = lib.tensor(logits, requires_grad=True), lib.tensor(target, requires_grad=kind == "probabilities")
        loss = lib.nn.functional.cross_entropy(x, y, lib.tensor(weight) if weighted else None, **options)
        (loss * loss).sum().backward()
        results.append([loss.detach(), x.grad, *([y.grad] if y.requires_grad else [])])
    for got, expected in zip(*results, strict=True):
        assert_allclose(got.numpy(), expected.numpy(), rtol=1e-11, atol=1e-12, strict=True)


@pytest.mark.parametrize("options", [*PATHS, {"label_smoothing": 0.1, "weight": [1.0, 2.0, 3.0]}])
@pytest.mark.parametrize("labels", [[0, 2, 1, 2], [0, -100, 1, 2]])
def test_second_derivatives_match_finite_differences(options, labels):
    logits, direction = np.random.default_rng(0).normal(size=(2, 4, 3))

    def gradient(x):  # of the square, so that the gradient entering the loss depends on `x` too
        return mg.gradients(F.cross_entropy(x, labels, **options) ** 2, x, create_graph=True)[0]

    x, ahead, behind = (mg.tensor(logits + h * direction, requires_grad=True) for h in (0, 1e-5, -1e-5))
    (curvature,) = mg.gradients((gradient(x) * direction).sum(), x)
    assert_allclose(curvature.numpy(), (gradient(ahead) - gradient(behind)).numpy() / 2e-5, atol=1e-7)


@pytest.mark.parametrize("options", [*PATHS, {"label_smoothing": 0.1}])
@pytest.mark.parametrize("rows", [0, 2])
def test_with_no_label_that_counts_the_loss_is_zero(options, rows):
    loss, gradient = loss_and_gradient(np.ones((rows, 3)), np.full(rows, -100), **options)
    assert loss == 0
    assert_allclose(gradient, np.zeros((rows, 3)), strict=True)


@pytest.mark.parametrize("options", [*PATHS, {"label_smoothing": 0.1}])
@pytest.mark.parametrize("junk", [-INF, INF, float("nan")])
def test_an_ignored_row_contributes_exactly_zero(options, junk):
    loss, gradient = loss_and_gradient([[1.0, 2.0, 3.0], [junk] * 3], [0, -100], **options)
    alone, expected = loss_and_gradient([[1.0, 2.0, 3.0]], [0], **options)
    assert_allclose(loss, alone, rtol=1e-6)
    assert_allclose(gradient, [expected[0], [0, 0, 0]], rtol=1e-6)


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("target", [[0], [[1.0, 0.0, 0.0]]])
def test_extreme_logits(options, target):
    for logits, expected_loss, expected_gradient in [
        ([0.0, -INF, 0.0], np.log(2), [-0.5, 0, 0.5]),
        ([-INF, 0.0, 0.0], INF, [-1, 0.5, 0.5]),
        ([-1e30, 1e30, 0.0], 2e30, [-1, 1, 0]),
    ]:
        loss, gradient = loss_and_gradient([logits], target, **options)
        assert_allclose(loss, expected_loss, rtol=1e-6)
        assert_allclose(gradient, [expected_gradient], rtol=1e-6)


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_label_out_of_range_is_an_index_error(options, label):
    with pytest.raises(IndexError, match=f"label {label} is out of range for 3 classes"):
        F.cross_entropy(mg.zeros((2, 3)), [0, label], **options)


def test_a_huge_unsigned_label_is_not_taken_for_an_ignored_one():
    with pytest.raises(IndexError, match="out of range"):
        F.cross_entropy(mg.zeros((1, 3)), np.array([2**64 - 100], np.uint64))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.uint64])
def test_labels_of_any_integer_type(dtype):
    assert F.cross_entropy(mg.zeros((2, 3)), np.array([0, 2], dtype)).item() == pytest.approx(np.log(3))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}])
def test_float16_is_summed_in_float32(options):
    loss, gradient = loss_and_gradient(np.zeros((100_000, 3), np.float16), np.zeros(100_000, int), **options)
    assert loss.dtype == gradient.dtype == np.float16
    assert loss == np.float16(np.log(3))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": [0, 1, 2]}, ValueError, r"\(2, 3\) need labels of shape \(2,\), not \(3,\)"),
        ({"target": [[0], [1]]}, ValueError, r"not \(2, 1\)"),
        ({"target": [0.0, 1.0]}, TypeError, "integer labels.*float32"),
        ({"target": [True, False]}, TypeError, "integer labels.*bool"),
        ({"input": [[1, 2, 3], [4, 5, 6]]}, TypeError, "floats, not int64"),
        ({"input": 1.0, "target": 0}, ValueError, r"not \(\)"),
        ({"weight": [1.0, 2.0]}, ValueError, r"weight.*\(3,\).*\(2,\)"),
        ({"reduction": "average"}, ValueError, "average"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing.*1.5"),
        ({"ignore_index": None}, TypeError, "ignore_index.*None"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"cross_entropy.*{message}"):
        F.cross_entropy(**{"input": mg.zeros((2, 3)), "target": [0, 1], **changes})
