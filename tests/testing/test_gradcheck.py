"""`gradcheck` and `numeric_gradient`: their options, their findings, and what they leave behind."""

import inspect
import itertools
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.testing.calls.call import Call

X = np.random.default_rng(0).normal(size=6)
SQUARE = np.random.default_rng(1).normal(size=(3, 3))


def failure(*args, **options):
    with pytest.raises(mg.GradientError) as caught:
        mg.gradcheck(*args, **options)
    assert caught.value.report.verdict == "fail", caught.value
    return caught.value.report


class Softplus(mg.Op):
    error: float = 1.0

    def forward(self, x):
        return np.logaddexp(0, x)

    def backward(self, grad, out, x):
        return self.error * grad / (1 + np.exp(-x))


class Network(nn.Module):
    def __init__(self, width, error=1.0, draws=False):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 4)
        self.activation, self.rng, self.draws = Softplus(error), mg.random.default_rng(1), draws
        self.register_buffer("calls", mg.zeros(()))

    def forward(self, x):
        self.calls += 1
        h = mg.relu(self.first(x)) * (mg.random.bernoulli(0.8, x.shape) if self.draws else 1)
        h = mg.relu(self.second(h)) * (self.rng.bernoulli(0.8, x.shape) if self.draws else 1)
        return self.last(self.activation(h))


# The report


def test_only_a_pass_is_truthy():
    report = mg.gradcheck(mg.sin, X)
    assert report and report.verdict == "pass" and 0 < report.resolution < 1e-4
    assert report.input is report.index is report.op is None
    assert not mg.gradcheck(Softplus(2.0), X, raises=False)


def test_the_error_is_an_assertion_that_survives_pickling():
    with pytest.raises(AssertionError, match="wrong gradient") as caught:
        mg.gradcheck(Softplus(2.0), X)
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


def test_the_seed_decides_the_report():
    first, again, other = (mg.gradcheck(mg.sin, X, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_one_wrong_element_among_many_is_found():
    x, weights = np.random.default_rng(0).normal(size=(50, 60)), np.ones((50, 60))
    weights[17, 42] = 1.01
    report = failure(lambda a, b: a * np.sin(b).sum(), 2.0, x, vjp=lambda g, a, b: (None, g * a * weights * np.cos(b)))
    assert (report.input, report.index) == ("b", (17, 42))
    assert report.analytic == pytest.approx(2.02 * np.cos(x[17, 42]))
    assert report.numeric == pytest.approx(2 * np.cos(x[17, 42]), rel=1e-5)


def overwriting(grad, x):
    result = np.zeros_like(x)
    result[[0, 0, 1]] = grad
    return result


@pytest.mark.parametrize(
    ("forward", "backward", "x", "words"),
    [
        (np.square, lambda g, x: g * x, X, "0.5 times what it should be"),
        (np.cos, lambda g, x: g * np.sin(x), X, "The sign is wrong"),
        (lambda x: (x * SQUARE).sum(), lambda g, x: g * SQUARE.T, SQUARE, "The gradient is transposed"),
        (lambda x: SQUARE @ x, lambda g, x: SQUARE @ g, X[:3], "Jacobian, not its transpose"),
        (lambda x: x[[0, 0, 1]], overwriting, X, "A sum is missing"),
        (lambda x: x + SQUARE, lambda g, x: g.mean(0), X[:3], "a mean over 3 terms"),
        (lambda x: x + SQUARE, lambda g, x: g, X[:3], "a sum over the broadcast axes is missing"),
        (lambda x: x.T, lambda g, x: g, SQUARE[:2], "it looks transposed"),
        (lambda x: x @ X, lambda g, x: g * X[::-1], X, "in the wrong places"),
        (lambda x: (x * np.log(x)).sum(), lambda g, x: g * np.log(x), abs(X), "off by the same amount"),
        (lambda x: np.tril(x).sum(), lambda g, x: g * (1 + np.eye(3)) / 2, SQUARE, "right for symmetric changes"),
        (np.log, lambda g, x: g / (x + 1e-3), abs(X), "suggests an epsilon"),
        (np.sin, lambda g, x: g * np.cos(x) * (x != 0), np.arange(3.0), "happens only at 0"),
        (np.sinh, lambda g, x: g * np.cosh(x.clip(-4, 4)), np.arange(-5.0, 7), "where the magnitude is at least 5"),
        (np.sin, lambda g, x: g * np.cos(x) * (np.arange(6) != 3), X, "Backward gives them nothing"),
        (lambda a: a * X, lambda g, a: g @ abs(X), np.array(2.0), "1 is wrong"),
        (np.sin, lambda g, x: np.cos(x), X, "ignores the gradient that it is given"),
        (np.sin, lambda g, x: g.clip(-5, 5) * np.cos(x), X, "not linear in the gradient"),
        (np.sin, lambda g, x: None, X, "The whole gradient of this input is zero"),
        (lambda x: x.clip(0), lambda g, x: g, X, "a mask is missing"),
        (np.max, lambda g, x: g * (x == x.max()), np.ones(3), "gives 3, but at points close by it gives 1"),
        (np.abs, lambda g, x: g * np.where(x == 0, 2, np.sign(x)), np.arange(3.0), "from -1 to 1"),
        (np.abs, lambda g, x: g * x / abs(x), np.arange(3.0), "gives NaN for x[0] = 0"),
        (np.sin, lambda g, x: g / (x - x), X, "where the function is finite"),
        (np.sin, lambda g, x: {}["key"], X, "backward raised KeyError"),
        (np.sin, lambda g, x: (g, g), X, "2 gradients for 1 inputs"),
        (np.square, lambda g, x: g * np.add(x, x, out=x), X, "writes into an input"),
        (np.sin, lambda g, x: np.multiply(g, np.cos(x), out=g), X, "writes into the gradient"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_finding_names_the_mistake(forward, backward, x, words):
    before = x.copy()
    assert words in failure(lambda x: forward(x), x, vjp=backward).message
    np.testing.assert_array_equal(x, before)


def test_the_numbers_are_right_where_a_part_runs_in_float32():
    report = failure(lambda x: np.sin(x.astype("float32")).astype(float), X, vjp=lambda g, x: 1.01 * g * np.cos(x))
    assert report.numeric == pytest.approx(np.cos(X[report.index]), rel=1e-3)


@pytest.mark.parametrize("threshold", [1e-9, 1e-6])
def test_a_special_case_in_backward_is_no_kink(threshold):
    """The square root of a matrix is smooth where eigenvalues repeat, though its eigenvectors are not."""

    def root(a):
        w, v = np.linalg.eigh((a + a.T) / 2)
        return v * np.sqrt(w) @ v.T

    def backward(grad, a, threshold=-1):
        w, v = np.linalg.eigh((a + a.T) / 2)
        kept = (abs(w[:, None] - w) > threshold) | np.eye(3, dtype=bool)
        return v @ (v.T @ (grad + grad.T) @ v * kept / (np.sqrt(w)[:, None] + np.sqrt(w))) @ v.T / 2

    a = np.eye(3) + np.outer(X[:3], X[:3])
    assert mg.gradcheck(root, a, vjp=backward)
    failure(root, a, vjp=lambda grad, a: backward(grad, a, threshold))


# Models


def test_ops_are_replayed_only_where_their_inputs_move():
    calls = Counter()

    class Counted(Softplus):
        name: str = ""

        def forward(self, x):
            calls[self.name] += 1
            return super().forward(x)

    def f(*inputs):
        calls["f"] += 1
        return sum(Counted(name=str(at))(x) for at, x in enumerate(inputs))

    assert mg.gradcheck(f, *SQUARE.astype("float32"))
    assert calls["f"] < 100 < calls["0"] < 300


@pytest.mark.parametrize("fn", [lambda x: x * x[0].item(), lambda x: x * mg.tensor(x)])
def test_a_replay_hides_no_path_that_the_tape_lacks(fn):
    failure(fn, X)


def test_a_forward_that_writes_leaves_no_mark():
    count = mg.zeros(())

    class Counting(Softplus):
        def forward(self, x):
            count[...] = count + 1
            return super().forward(x)

    assert mg.gradcheck(Counting(), X) and count.item() == 0


def test_a_replay_is_dropped_where_a_size_changes():
    subject = Call(lambda x: x[x > 0.5].sum() / len(x[x > 0.5]), [np.arange(3.0)]).explore().subject()
    assert [subject.forward(np.array(x)).item() for x in ([0.0, 1, 3], [2.0, 1, 3], [0.0, 1, 4])] == [2, 2, 2.5]


@pytest.mark.parametrize("width", [4, pytest.param(224, marks=pytest.mark.large, id="100,000 weights")])
def test_a_float32_model_passes_and_is_left_as_it_was(width):
    mg.random.seed(0)
    model, x = Network(width, draws=True), mg.random.normal(size=(4, width)).requires_grad_()
    model(x).sum().backward()
    tensors = [x, *model.parameters(), model.calls]

    def state():
        grads = [t.grad for t in tensors[:-1]]
        return [t.tolist() for t in (*tensors, *grads, mg.random.get_state(), model.rng.get_state())]

    before = state()
    assert mg.gradcheck(model, x)
    assert state() == before
    assert None not in mg.gradients(model(x).sum(), tensors[:-1])


def test_the_guilty_op_and_its_line_are_named():
    mg.random.seed(0)
    report = failure(Network(8, error=1.1), mg.random.normal(size=(4, 8)))
    lines, first = inspect.getsourcelines(Network.forward)
    assert report.op == "Softplus"
    assert f"{__file__}:{first + len(lines) - 1}" in report.message


def test_the_guilty_op_is_found_behind_a_random_draw():
    assert failure(lambda x: Softplus(1.1)(x * mg.random.uniform(1, 2, size=x.shape)), X[:1]).op == "Softplus"


def test_parameters_that_a_function_closes_over_are_checked_by_name():
    mg.random.seed(0)
    model = Network(16, error=2.0)
    model.first.requires_grad_(False)
    assert failure(lambda: F.cross_entropy(model(mg.ones((2, 16))), mg.tensor([0, 1]))).input == "model.second.weight"
    assert failure(model, mg.ones((2, 16), dtype=mg.int64)).input == "second.weight"


def test_a_parameter_may_also_be_an_input():
    layer = nn.Linear(2, 2)
    assert mg.gradcheck(lambda weight: layer(weight), layer.weight)


def test_a_function_that_calls_backward_or_writes_leaves_no_mark():
    w, x = mg.ones(2, requires_grad=True), mg.tensor([1.0, 2.0])

    def untidy(x):
        (w * 2).sum().backward()
        x *= w
        return x

    with mg.no_grad():
        assert mg.gradcheck(untidy, x)
    assert w.grad is None and x.tolist() == [1, 2] and not x.requires_grad


def test_a_cut_in_the_tape_is_named():
    report = failure(lambda x: x * x.detach(), X)
    assert report.op is None and f"no gradient passes .detach() at {__file__}" in report.message


def test_a_custom_op_that_writes_fails_by_name():
    class Careless(Softplus):
        def backward(self, grad, out, x):
            grad /= 1 + np.exp(-x)
            return grad

    report = failure(lambda x: 2 * Careless()(x), X)
    assert report.op == "Careless" and "writes into one of its arguments" in report.message


def test_an_op_that_is_the_whole_function_is_reported_once():
    report = failure(Softplus(2.0), X)
    assert report.op == "Softplus" and report.message.count("wrong gradient") == 1
    assert type(report.resolution) is type(report.analytic) is type(report.numeric) is float


def test_an_opaque_rule_under_grad_is_blamed_on_its_op():
    class Opaque(Softplus):
        def backward(self, grad, out, x):
            return grad / (1 + np.exp(-np.asarray(x)))

    report = failure(mg.grad(lambda x: Opaque()(x).sum()), X)
    assert report.op == "Opaque" and f"Opaque.backward, called at {__file__}" in report.message


def test_a_backward_that_draws_leaves_the_random_state():
    class Drawing(Softplus):
        def backward(self, grad, out, x):
            return grad * mg.random.uniform(size=x.shape).numpy()

    before = mg.random.get_state().tolist()
    assert failure(Drawing(), X).op == "Drawing"
    assert mg.random.get_state().tolist() == before


# Repeatability and ties


def test_a_backward_that_is_not_repeatable_never_passes():
    rng = np.random.default_rng(0)
    report = mg.gradcheck(np.sin, X, vjp=lambda g, x: g * rng.normal(size=6), raises=False)
    assert report.verdict == "inconclusive" and "backward pass is not repeatable" in report.message
    assert mg.gradcheck(np.sin, X, vjp=lambda g, x: g * np.cos(x) * (1 + 1e-15 * rng.normal(size=6)))


def test_a_function_that_seldom_differs_is_not_repeatable():
    calls = itertools.count(1)
    report = mg.gradcheck(lambda x: x * (next(calls) % 20 > 0), X, vjp=lambda g, x: 2 * g, raises=False)
    assert "not repeatable" in report.message


@pytest.mark.parametrize("seed", [0, *[pytest.param(seed, marks=pytest.mark.large) for seed in (1, 2)]])
def test_ties_for_a_middle_rank_may_share(seed):
    x = np.random.default_rng(seed).integers(1, 6, 201).astype(float)
    assert mg.gradcheck(np.median, x, vjp=lambda g, x: g * (tied := x == np.median(x)) / tied.sum(), seed=seed)
    failure(np.median, x, vjp=lambda g, x: g * (x == np.median(x)), seed=seed)


def test_many_kinks_together_do_not_look_smooth():
    x = np.random.default_rng(13).integers(1, 4, 200).astype(float)
    assert mg.gradcheck(np.sort, x, vjp=lambda g, x: g[np.argsort(np.argsort(x, kind="stable"))], seed=13)


def test_ties_may_be_broken_by_position():
    def backward(grad, x):
        latest = np.maximum.accumulate(np.where(x == np.maximum.accumulate(x), np.arange(x.size), 0))
        return np.bincount(latest, grad, x.size)

    x = (np.arange(120) // 30 + np.random.default_rng(0).integers(0, 2, 120)).astype("float32")
    assert mg.gradcheck(np.maximum.accumulate, x, vjp=backward)


# Options


def test_inputs_and_outputs_nest_and_integers_are_passed_over():
    def f(batch, k, rate, error):
        values, indices = mg.topk(batch["pair"][0], k)
        return {"top": (values * rate, indices), "rest": [Softplus(error)(batch["pair"][1])[batch["rows"]], None]}

    batch = {"pair": (mg.tensor(X), X.astype("float32")), "rows": np.array([0, 2])}
    assert mg.gradcheck(f, batch, 2, 0.5, 1.0)
    assert failure(f, batch, 2, 0.5, 2.0).input == "batch['pair'][1]"


def test_a_numpy_pair_may_nest_too():
    def forward(pair, rows):
        return pair["a"][rows] * pair["b"], rows + 1

    def backward(grads, pair, rows):
        assert grads[1] is None
        return {"a": np.bincount(rows, grads[0] * pair["b"], 6), "b": grads[0] * pair["a"][rows]}, None

    assert mg.gradcheck(forward, {"a": X, "b": X[:3]}, np.array([1, 1, 4]), vjp=backward)


def test_a_python_float_alone_is_an_input():
    assert failure(Softplus(2.0), 0.0).analytic == 1


def test_higher_orders():
    class Frozen(Softplus):
        def backward(self, grad, out, x):
            return grad / (1 + np.exp(-mg.asarray(x).detach()))

    assert mg.gradcheck(mg.sin, X[:2], order=3)
    assert mg.gradcheck(Frozen(), X)
    report = failure(Frozen(), X, order=2)
    assert report.op == "Frozen" and "order 2" in report.message


def test_a_straight_through_estimator_needs_its_surrogate():
    def rounded(x):
        return x + (mg.round(x) - x).detach()

    assert "surrogate=" in failure(rounded, X).message
    assert mg.gradcheck(rounded, X, surrogate=lambda x: x)
    assert failure(rounded, X, surrogate=mg.tanh).analytic == 1
    assert failure(Softplus(), X, surrogate=mg.tanh).op == "Softplus"
    with pytest.raises(ValueError, match="surrogate's results have shapes"):
        mg.gradcheck(rounded, X, surrogate=mg.sum)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (mg.floor, 1000 * X),
        (lambda x: mg.where(x > 0.5, x, 0.0).sum(), np.random.default_rng(0).normal(size=5000)),
        (lambda x: x**1.5, np.arange(3.0)),
        (F.log_softmax, np.array([1, -np.inf, 2])),
        (mg.nansum, np.array([1, np.nan])),
        (mg.sin, np.zeros((0, 3))),
        (lambda x: F.softmax(x).sum(), X),
        (mg.vmap(mg.grad(mg.sin)), X),
    ],
)
def test_right_gradients_in_awkward_places(fn, x):
    assert mg.gradcheck(fn, x)


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (lambda x: x * np.random.default_rng().random(), X, "not repeatable"),
        (mg.argmax, X, "returns no floats"),
        (mg.log, -np.ones(2), "every output is NaN"),
        (mg.sqrt, np.arange(2.0), "does look infinite"),
        (lambda x: x + 1e30, X, "cannot be measured"),
    ],
)
def test_what_cannot_be_checked_is_inconclusive(fn, x, words):
    with pytest.raises(mg.GradientError, match=f"^inconclusive: .*{words}"):
        mg.gradcheck(fn, x)


def test_bad_calls():
    with pytest.raises(TypeError, match="needs an instance"):
        mg.gradcheck(Softplus, X)
    with pytest.raises(TypeError, match="nothing to differentiate"):
        mg.gradcheck(mg.sin, 3)
    with pytest.raises(ValueError, match="order must be"):
        mg.gradcheck(mg.sin, X, order=0)
    with pytest.raises(ValueError, match="no derivative of its own"):
        mg.gradcheck(np.sin, X, vjp=np.multiply, order=2)
    with pytest.raises(ZeroDivisionError):
        mg.gradcheck(lambda x: 1 / 0, X)


def test_neither_pytorch_nor_jax_is_imported():
    code = "import sys, minigrad as mg; mg.gradcheck(mg.sin, 1.0); assert not {'torch', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# numeric_gradient


def test_numeric_gradient_suits_its_step_to_each_element():
    a, b = np.array([1e-9, 1.0, 1e9]), np.array([[0.0, 1e-12, 3.0]])
    for_a, for_b = mg.numeric_gradient(lambda a, n, b: n * np.log(a).sum() + np.exp(b).sum(), a, 2, b)
    np.testing.assert_allclose(for_a, 2 / a, rtol=1e-7)
    np.testing.assert_allclose(for_b, np.exp(b), rtol=1e-7)


def test_numeric_gradient_in_lower_precision():
    (of_tensor,) = mg.numeric_gradient(lambda x: x.sin().sum(), mg.tensor(X, mg.float32))
    (of_cast,) = mg.numeric_gradient(lambda x: float(np.sin(x.astype("float32")).sum()), X)
    assert of_tensor.dtype == np.float32
    np.testing.assert_allclose([of_tensor, of_cast], [np.cos(X)] * 2, rtol=2e-3)


def test_numeric_gradient_needs_a_repeatable_scalar():
    with pytest.raises(ValueError, match="one float"):
        mg.numeric_gradient(np.sin, X)
    with pytest.raises(ValueError, match="not repeatable"):
        mg.numeric_gradient(lambda x: x.sum() * np.random.default_rng().random(), X)
