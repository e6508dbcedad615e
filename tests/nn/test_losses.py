"""Losses, against PyTorch and finite differences."""

from functools import partial
from itertools import combinations, product

import numpy as np
import pytest
from jit_checks import eager, strict
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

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


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_label_out_of_range_names_the_loss(wrap, dtype):
    with pytest.raises(IndexError, match=r"^nll_loss: label 3"):
        wrap(F.nll_loss)(mg.zeros((1, 3)), np.array([3], dtype))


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
        ({"target": np.eye(2, 3), "ignore_index": 1}, ValueError, "ignore_index=1 needs integer labels"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"cross_entropy.*{message}"):
        F.cross_entropy(**{"input": mg.zeros((2, 3)), "target": [0, 1], **changes})


RNG = np.random.default_rng(0)
A, B, C = 2 * RNG.normal(size=(3, 5, 4))
P, Q = RNG.uniform(0.05, 0.95, (2, 5, 4))
SIGNS, CLASSES = np.array([1, -1, -1, 1, -1]), np.array([0, 3, 2, 2, 1])
# The function, its layer, sets of inputs, and options of which every combination is tried.
LOSSES = [
    ("cross_entropy", "CrossEntropyLoss", [(A, CLASSES)], {"weight": P[0], "ignore_index": 2, "label_smoothing": 0.1}),
    (
        "nll_loss",
        "NLLLoss",
        [(A, CLASSES), (A[0], np.array(3)), (np.stack([A.T, B.T]), np.stack([CLASSES, 3 - CLASSES]))],
        {"weight": P[0], "ignore_index": 2},
    ),
    ("binary_cross_entropy", "BCELoss", [(P, Q), (P, Q.round())], {"weight": P[0]}),
    (
        "binary_cross_entropy_with_logits",
        "BCEWithLogitsLoss",
        [(A, Q), (A.round(), Q.round())],
        {"weight": P[:, :1], "pos_weight": 3 * Q[0]},
    ),
    ("mse_loss", "MSELoss", [(A, B)], {}),
    ("mse_loss", None, [(A, B)], {"weight": P}),
    ("l1_loss", "L1Loss", [(A.round(), B.round())], {}),
    ("l1_loss", None, [(A, B)], {"weight": P}),
    ("smooth_l1_loss", "SmoothL1Loss", [(A, B), (A.round(), B.round())], {"beta": 2.0}),
    ("smooth_l1_loss", None, [(A, B)], {"beta": 0.0}),
    ("huber_loss", "HuberLoss", [(A, B), (A.round(), B.round())], {"delta": 2.0}),
    ("huber_loss", None, [(A, B)], {"weight": P}),
    ("kl_div", "KLDivLoss", [(A, P), (A, P[0])], {"log_target": True, "reduction": "batchmean"}),
    ("poisson_nll_loss", "PoissonNLLLoss", [(P, 4 * Q)], {"log_input": False, "full": True, "eps": 0.1}),
    ("gaussian_nll_loss", "GaussianNLLLoss", [(A, B, v) for v in (P, P[:, 0], P[:, :1])], {"full": True, "eps": 0.4}),
    ("margin_ranking_loss", "MarginRankingLoss", [(A[:, 0], B[:, 0], SIGNS)], {"margin": 0.7}),
    ("hinge_embedding_loss", "HingeEmbeddingLoss", [(A[:, 0], SIGNS), (A.T, SIGNS)], {"margin": 0.3}),
    ("cosine_embedding_loss", "CosineEmbeddingLoss", [(A, B, SIGNS), (A[0], B[0], np.array(1))], {"margin": -0.4}),
    (
        "triplet_margin_loss",
        "TripletMarginLoss",
        [(A, B, C), (A[0], B[0], C[0])],
        {"margin": 3.0, "p": 1.5, "swap": True, "eps": 0.1},
    ),
]


def outcome(lib, function, arrays):
    inputs = [lib.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    result = function(*inputs)
    (result * result + result).sum().backward()
    return [result.detach().numpy(), *[x.grad.numpy() for x in inputs if x.requires_grad]]


def assert_alike(ours, theirs, arrays):
    for got, expected in zip(outcome(mg, ours, arrays), outcome(torch, theirs, arrays), strict=True):
        assert_allclose(got, expected, rtol=1e-8, atol=1e-9, strict=True)


def in_either(lib, options):
    return {key: lib.tensor(value) if isinstance(value, np.ndarray) else value for key, value in options.items()}


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize(("name", "layer", "inputs", "options"), LOSSES, ids=[row[0] for row in LOSSES])
def test_every_loss_and_option_is_pytorchs(name, layer, inputs, options):
    subsets = [dict(chosen) for size in range(len(options) + 1) for chosen in combinations(options.items(), size)]
    for arrays, chosen, reduction in product(inputs, subsets, ["mean", "sum", "none"]):
        ours, theirs = (in_either(lib, {"reduction": reduction, **chosen}) for lib in (mg, torch))
        assert_alike(partial(getattr(F, name), **ours), partial(getattr(torch.nn.functional, name), **theirs), arrays)
    for chosen in ({}, options) if layer else ():
        ours, theirs = (getattr(lib.nn, layer)(**in_either(lib, chosen)) for lib in (mg, torch))
        assert_alike(ours, theirs, inputs[0])
        assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))


@pytest.mark.parametrize(("name", "layer", "inputs", "options"), LOSSES, ids=[row[0] for row in LOSSES])
def test_the_mean_over_an_empty_batch_is_zero(name, layer, inputs, options):
    assert getattr(F, name)(*[mg.tensor(x[:0]) for x in inputs[0]]).item() == 0


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
def test_one_sample_takes_a_vector_of_one_label(name):
    """PyTorch takes it too, but its backward pass then fails, so it gets the label alone."""
    theirs = getattr(torch.nn.functional, name)
    assert_alike(getattr(F, name), lambda scores, labels: theirs(scores, labels[0]), (A[0], CLASSES[1:2]))


def test_equal_scores_are_pushed_apart():
    """The hinge is a `clip`, whose slope at its bound is 1. Here, PyTorch's versions disagree."""
    scores = [mg.ones(2, requires_grad=True) for _ in range(2)]
    loss = F.margin_ranking_loss(*scores, [1, -1], reduction="sum")
    assert [grad.tolist() for grad in mg.gradients(loss, scores)] == [[-1, 1], [1, -1]]


@pytest.mark.parametrize("axis", [0, -1])
def test_a_number_is_a_vector_of_one_element(axis):
    x, y = np.array(-2.0), np.array(3.0)
    assert_alike(nn.CosineSimilarity(axis), torch.nn.CosineSimilarity(axis), (x, y))
    for name in "softmax", "log_softmax", "normalize":
        assert_alike(partial(getattr(F, name), axis=axis), partial(getattr(torch.nn.functional, name), dim=axis), [x])


@pytest.mark.parametrize("arrays", [(A, B), (A[:, None], B[None]), (A, B[:, :1]), (A, B[0])])
def test_distances_are_pytorchs(arrays):
    for axis in 0, 1, -1:
        assert_alike(nn.CosineSimilarity(axis), torch.nn.CosineSimilarity(axis), arrays)
    for settings in (), (1, 0.1, True), (3,), (INF,):
        assert_alike(nn.PairwiseDistance(*settings), torch.nn.PairwiseDistance(*settings), arrays)


@pytest.mark.parametrize(
    ("function", "x", "others", "value", "gradient"),
    [
        (F.binary_cross_entropy_with_logits, [INF, -INF, -1e30], [[1, 0, 1]], 1e30 / 3, [0, 0, -1 / 3]),
        (F.binary_cross_entropy_with_logits, [30.0], [[1]], np.exp(-30), [-np.exp(-30)]),
        (F.binary_cross_entropy, [0.0, 1.0, 0.0, 1.0], [[1, 0, 0, 1]], 50, [0, 0, 0.25, -0.25]),
        (F.binary_cross_entropy, [2.0**-120], [[1]], 120 * np.log(2), [-(2.0**120)]),
        (F.binary_cross_entropy, [2.0**-140], [[1]], 140 * np.log(2), [0]),
        (F.nll_loss, [[-INF, -1.0], [np.nan, 0.0]], [[1, -100]], 1, [[0, -1], [0, 0]]),
        (F.nll_loss, [[-1.0, -1.0]], [[-100]], 0, [[0, 0]]),
        (F.kl_div, [-INF, -1.0], [[0.0, 1.0]], 0.5, [0, -0.5]),
        (partial(F.kl_div, log_target=True), [-INF, -1.0], [[-INF, 0.0]], 0.5, [0, -0.5]),
        (partial(F.poisson_nll_loss, full=True), [-INF], [[0]], 0, [0]),
        (partial(F.mse_loss, weight=[1, 0]), [1.0, 1.0], [[3, np.nan]], 4, [-4, 0]),
        (F.huber_loss, [1e30], [[0]], 1e30, [1]),
        (F.smooth_l1_loss, [1e30], [[0]], 1e30, [1]),
        (F.gaussian_nll_loss, [2.0], [[0], 1.0], 2, [2]),
        (F.cosine_similarity, [[3e30, 4e30]], [[[3e30, 4e30]]], [1], [[0, 0]]),
        (F.cosine_embedding_loss, [[0.0, 0.0]], [[[0, 0]], [1]], 1, [[0, 0]]),
        (partial(F.pairwise_distance, eps=0), [1.0, 2.0], [[1, 2]], 0, [0, 0]),
    ],
)
def test_extreme_inputs(function, x, others, value, gradient):
    x = mg.tensor(x, requires_grad=True)
    result = function(x, *others)
    result.backward()
    assert_allclose(result.numpy(), value, rtol=1e-6)
    assert_allclose(x.grad.numpy(), gradient, rtol=1e-6, atol=1e-30)


def test_the_curvature_of_a_logit_of_zero():
    assert mg.grad(mg.grad(lambda x: F.binary_cross_entropy_with_logits(x, 1.0)))(0.0).item() == 0.25


def test_float16_squares_do_not_overflow_before_the_mean():
    x = mg.tensor([1000.0] + [0.0] * 99, mg.float16)
    assert_allclose(F.mse_loss(x, mg.zeros_like(x)).numpy(), np.float16(1e4), strict=True)


PAIRED = ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "hinge_embedding_loss"]


@pytest.mark.parametrize("wrap", [eager, strict])
@pytest.mark.parametrize("loss", [*[getattr(F, name) for name in PAIRED], partial(F.gaussian_nll_loss, var=1.0)])
def test_shapes_that_would_compare_every_pair_are_refused(wrap, loss):
    for shapes in ((3, 1), (3,)), ((3,), (3, 1)), ((3, 1), (1, 3)), ((2, 1, 4, 4), (2, 4, 4)):
        with pytest.raises(ValueError, match="every pair; give them one shape"):
            wrap(lambda x, y: loss(x, y))(*map(mg.ones, shapes))


@pytest.mark.parametrize("wrap", [eager, strict])
def test_one_side_may_be_shared(wrap):
    for x, y in (A, B[0, 0]), (A, B[0]), (A[0], B), (A[0], B[:1]), (A[0, 0], B[0, :1]):
        assert_allclose(wrap(F.mse_loss)(mg.tensor(x), mg.tensor(y)), np.mean((x - y) ** 2))
    divergence = wrap(F.kl_div)(mg.tensor(A[0]), mg.tensor(P), reduction="batchmean")
    assert_allclose(divergence, np.sum(P * (np.log(P) - A[0])) / len(P))


@pytest.mark.parametrize("wrap", [eager, strict])
@pytest.mark.parametrize(
    ("loss", "inputs", "good", "bad"),
    [
        (F.cosine_embedding_loss, (A, B), SIGNS, [0, 2]),
        (F.hinge_embedding_loss, (A[:, 0],), SIGNS * 1.0, [0, 0.5, np.nan]),
        (F.hinge_embedding_loss, (A[:, 0],), np.ones(5, bool), [False]),
        (F.hinge_embedding_loss, (A[:, 0],), np.ones(5, np.uint8), [0, 255]),
        (F.margin_ranking_loss, (A[:, 0], B[:, 0]), SIGNS, [0]),
        (F.binary_cross_entropy_with_logits, (A,), Q, [-1, 255]),
        (F.cross_entropy, (A,), Q, [-1]),
        (F.kl_div, (A,), Q, [-1]),
        (F.poisson_nll_loss, (A,), Q, [-1]),
    ],
)
def test_a_target_outside_its_domain_is_refused(wrap, loss, inputs, good, bad):
    run, inputs = wrap(loss), [mg.tensor(x) for x in inputs]
    run(*inputs, mg.tensor(good))
    for value in bad:
        target = good.copy()
        target.flat[-1] = value
        with pytest.raises(ValueError, match=f"{loss.__name__}: .*target.*, not {value}"):
            run(*inputs, mg.tensor(target))


def test_a_target_may_be_rounded_out_of_range_or_have_no_weight():
    loss = F.binary_cross_entropy_with_logits([0.0, 0.0], [1 + 1e-6, -1], [1, 0], reduction="none")
    assert_allclose(loss, [np.log(2), 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.mse_loss(A, B.T), ValueError, r"mse_loss.*\(5, 4\).*\(4, 5\)"),
        (lambda: F.mse_loss(A, B, reduction="batchmean"), ValueError, "mse_loss.*batchmean"),
        (lambda: F.mse_loss(A * 1j, B), TypeError, "mse_loss.*complex"),
        (lambda: F.binary_cross_entropy(P[:, :1], Q[:, 0]), ValueError, r"\(5, 1\).*\(5,\)"),
        (lambda: F.binary_cross_entropy([0.5, 2.0], [0, 1]), ValueError, "not 2.0.*with_logits"),
        (lambda: F.binary_cross_entropy(0.5, -1.0), ValueError, "not -1.0"),
        (lambda: F.binary_cross_entropy_with_logits(A[0], Q[0], P), ValueError, r"weight.*\(5, 4\).*\(4,\)"),
        (lambda: F.nll_loss(A, CLASSES + 1), IndexError, "label 4 is out of range"),
        (lambda: F.nll_loss(A, P), TypeError, "nll_loss.*integer labels"),
        (lambda: F.smooth_l1_loss(A, B, beta=-1), ValueError, "beta.*-1"),
        (lambda: F.huber_loss(A, B, delta=0), ValueError, "delta.*0"),
        (lambda: F.gaussian_nll_loss(A, B, -1.0), ValueError, "negative.*-1.0"),
        (lambda: F.gaussian_nll_loss(A, B, P[0]), ValueError, r"var of shape \(4,\)"),
        (lambda: F.margin_ranking_loss(A[:, :1], B[:, :1], SIGNS), ValueError, r"\(5, 1\), \(5, 1\), \(5,\)"),
        (lambda: F.cosine_embedding_loss(A, B, SIGNS[:, None]), ValueError, r"\(5, 1\)"),
        (lambda: F.triplet_margin_loss(A, B, C, margin=0), ValueError, "margin"),
    ],
)
def test_bad_arguments_of_the_other_losses(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("transform", [partial(mg.jit, strict=True), mg.vmap])
def test_values_are_checked_under_transforms(transform):
    loss = transform(lambda p: F.binary_cross_entropy(p, mg.ones_like(p)))
    assert_allclose(loss(mg.full((2, 2), 0.5)).numpy(), np.log(2), rtol=1e-6)
    with pytest.raises(ValueError, match=r"not 1\.5"):
        loss(mg.tensor([[0.5, 0.5], [0.5, 1.5]]))
