"""Ops that a user writes."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special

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


def custom(forward=lambda x: 2 * x, backward=lambda grad, x: 2 * grad, inline=False):
    methods = {"forward": lambda self, x: forward(x), "backward": lambda self, grad, out, x: backward(grad, x)}
    return type("Mine", (mg.Op,), methods | {"inline": inline})()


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


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.add.at(x, [0], 1),
        lambda x: x.sort(),
        lambda x: np.negative(x, out=x),
        lambda x: np.copyto(x, 0),
        lambda x: x.reshape(-1, 1).fill(0),
        lambda x: linalg.blas.dscal(2.0, x),
    ],
)
@pytest.mark.parametrize("method", ["forward", "backward"])
def test_every_route_of_writing_raises_and_harms_nothing(x, write, method):
    op = custom(**{method: lambda *arguments: (write(arguments[-1]), arguments[0])[1]})
    with pytest.raises(ValueError, match=f"Mine.{method} writes into"):
        op(x).sum().backward()
    assert x.tolist() == [-1, 0.5, 2]


@pytest.mark.parametrize(
    "leave",
    [
        np.asarray,
        lambda x: mg.asarray(x).numpy(),
        lambda x: np.array(x.tolist()),
        lambda x: np.array([y.item() for y in x]),
    ],
)
def test_a_rule_that_leaves_tensors_does_not_lose_a_derivative_silently(x, leave):
    op = custom(np.square, lambda grad, x: 2 * grad * leave(x))
    (first,) = mg.gradients(op(x).sum(), x, create_graph=True)
    assert first.tolist() == [-2, 1, 4]
    assert mg.jvp(op, (x,), (x,))[1].tolist() == [2, 0.5, 8]
    for differentiate in (first.sum().backward, lambda: mg.jvp(mg.grad(lambda x: op(x).sum()), (x,), (x,))):
        with pytest.raises(NotImplementedError, match="Mine has no second derivative"):
            differentiate()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("rule", [lambda grad, x: np.full(3, 2.0), lambda grad, x: mg.multiply(grad, 2)])
def test_a_rule_may_give_an_array_or_a_tensor(x, rule, create_graph):
    (first,) = mg.gradients(custom(backward=rule)(x).sum(), x, create_graph=create_graph)
    assert (type(first.numpy()), first.tolist()) == (np.ndarray, [2, 2, 2])


class Stashing(mg.Op):
    def forward(self, x):
        self.saved = x
        return x * x

    def backward(self, grad, out, x):
        return 2 * self.saved * grad


def test_state_on_self_serves_one_application_and_one_derivative(x):
    op = Stashing()
    for scale in (1, 2):
        assert mg.grad(lambda x: op(x).sum())(x * scale).tolist() == [-2 * scale, scale, 4 * scale]
    for twice in (lambda x: op(x) + op(-x), mg.vmap(op), mg.jit(lambda x: op(op(x)))):
        with pytest.raises(RuntimeError, match=r"Stashing.backward reads self.saved"):
            twice(x).sum().backward()
    with pytest.raises(NotImplementedError, match=r"no second derivative.*self.saved"):
        mg.hessian(lambda x: op(x).sum())(x)


class Power(mg.Op):
    def __init__(self, exponent):
        self.exponent, self.calls = exponent, 0

    def forward(self, x, shift, mode):
        self.calls += 1
        assert (type(shift), mode) == (float, "plain")
        return x**self.exponent + shift

    def backward(self, grad, out, x, shift, mode):
        return grad * self.exponent * x ** (self.exponent - 1), None, None


class Needy(Softplus):
    beta = 2.0
    gamma: float


def test_an_init_of_its_own_python_arguments_and_pickling(x):
    op, needy = pickle.loads(pickle.dumps((Power(3), Needy(gamma=4))))
    skipped = mg.testing.check_op(op, x, 0.5, "plain", reference=lambda x, shift, _: x**3 + shift).skipped
    assert skipped.keys() == {"graph"} and "declare it as a setting" in skipped["graph"]  # a file holds only fields
    assert repr(needy) == "Needy(beta=2.0, gamma=4)"
    with pytest.raises(TypeError, match="Needy needs a value for gamma"):
        Needy()


class InlineSoftplus(Softplus):
    inline = True


class Clipped(mg.Op):
    """Its gradient is not that of its forward."""

    limit: float
    inline = True

    def forward(self, x, scale):
        return np.sqrt(4.0) * x * scale, x.argmax()

    def backward(self, grad, out, x, scale):
        return np.clip(grad[0], -self.limit, self.limit), grad[0] * x


def test_an_inline_op_is_compiled_and_keeps_the_contract(x):
    step = mg.jit(mg.grad(lambda x: InlineSoftplus(2.0)(x).sum()), strict=True)
    assert_allclose(step(x.detach()).numpy(), special.expit(2 * x.numpy()))
    assert "Softplus" not in step.explain() and "Opaque" not in step.explain()
    assert mg.testing.check_op(InlineSoftplus(2.0), x).skipped.keys() == {"values"}


def looped(f, in_axes):
    return lambda xs, shared: mg.stack([f(x, shared) for x in xs])


@pytest.mark.parametrize("inner", [lambda f: f, mg.jit])
@pytest.mark.parametrize("outer", [lambda f: f, mg.jit(strict=True)])
def test_the_backward_of_an_inline_op_defines_its_gradient(inner, outer):
    def outcome(mapper, xs, scale):
        y = inner(mapper(mapper(lambda x, scale: Clipped(0.25)(x, scale)[0], (0, None)), (0, None)))(xs, scale)
        return y, *mg.gradients(y.sum(), [xs, scale])

    inputs = mg.arange(12.0).reshape(2, 3, 2).requires_grad_(), mg.tensor(3.0, requires_grad=True)
    expected, compiled = outcome(looped, *inputs), outer(lambda *inputs: outcome(mg.vmap, *inputs))
    assert (np.unique(expected[1].numpy()), expected[2].item()) == (0.25, 66)
    for _ in range(2):
        for actual, wanted in zip(compiled(*inputs), expected, strict=True):
            assert_allclose(actual.numpy(), wanted.numpy(), strict=True)


def test_an_inline_op_is_batched():
    calls = []
    op = custom(lambda x: calls.append(1) or 2 * x, lambda grad, x: calls.append(1) or 3 * grad, inline=True)
    assert mg.vmap(mg.grad(op))(mg.ones(50)).tolist() == [3] * 50
    assert len(calls) == 2


def test_jit_notices_a_changed_setting_of_an_inline_op(x):
    op = Clipped(0.25)
    slope = mg.jit(mg.grad(lambda x: op(x, 1.0)[0].sum()), strict=True)
    for op.limit in (0.25, 0.5):
        assert slope(x.detach()).tolist() == [op.limit] * 3


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_an_inline_op_that_cannot_be_traced(x, method):
    op = custom(**{method: lambda *arguments: special.cbrt(arguments[0])}, inline=True)
    slope, message = mg.grad(lambda x: op(x).sum()), f"Mine has inline = True, but its {method} cannot be traced"
    jitted = mg.jit(slope)
    assert jitted(x).tolist() == slope(x).tolist() and "deferred" in jitted.explain()
    with pytest.raises(TypeError, match=message):
        mg.vmap(slope)(x)


def test_the_example_finds_the_mistake_and_learns_a_sparse_mixture():
    script = Path(__file__).parents[2] / "examples" / "custom_op.py"
    result = subprocess.run([sys.executable, "-W", "error", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"fail: .*FirstAttempt.backward.*Mended:\npassed: .*second derivative", result.stdout, re.DOTALL)
    assert result.stdout.split("Mixture:")[1].split() == [
        f"{w:.2f}" for w in np.bincount([1, 4, 9], [0.5, 0.3, 0.2], 12)
    ]


def test_mistakes_in_the_calling_convention_are_explained():
    class Scale(mg.Op):
        factor: object = 2.0

        def forward(self, x):
            return self.factor * x

        def backward(self, grad, x):
            return self.factor * grad

    x = mg.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"called as backward\(self, grad, out"):
        Scale()(x).sum().backward()
    with pytest.raises(TypeError, match="Scale got tensors inside a list"):
        Scale()([x, x])
    with pytest.raises(TypeError, match="Scale uses a tensor that requires a gradient"):
        Scale(x)(x)


@pytest.mark.parametrize("jit", [lambda f: f, mg.jit])
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_sees_the_settings_that_forward_had(jit, create_graph):
    class Scale(mg.Op):
        factor: float

        def forward(self, x):
            return self.factor * x

        def backward(self, grad, out, x):
            return self.factor * grad

    op, x, results = Scale(0.0), mg.tensor(1.0, requires_grad=True), []
    scale = jit(lambda x: op(x))
    for op.factor in (2.0, 3.0, 5.0):
        results.append(scale(x))
    assert [mg.gradients(y, x, create_graph=create_graph)[0].item() for y in results] == [2, 3, 5]


class Helped(mg.Op):
    """`keep` stores the input on the op, and `recall` finds it again."""

    def __init__(self, keep, recall):
        self.keep, self.recall = keep, recall
        self.notes, self.stack, self.buffer, self.context = {}, [], np.zeros(3), SimpleNamespace()

    def forward(self, x):
        self.keep(self, x)
        return x * x

    def backward(self, grad, out, x):
        return 2 * self.recall(self) * grad


@pytest.mark.parametrize("jit", [lambda f: f, mg.jit])
@pytest.mark.parametrize(
    ("keep", "recall"),
    [
        (lambda op, x: setattr(op, "x", x), lambda op: op.x),
        (lambda op, x: op.notes.update(x=x), lambda op: op.notes["x"]),
        (lambda op, x: op.stack.append(x), lambda op: op.stack[-1]),
        (lambda op, x: np.copyto(op.buffer, x), lambda op: op.buffer),
        (lambda op, x: setattr(op.context, "x", x), lambda op: op.context.x),
    ],
)
@pytest.mark.filterwarnings("ignore::minigrad.JitWarning")
def test_state_on_self_is_found_however_it_is_kept_and_read(x, keep, recall, jit):
    op = Helped(keep, recall)
    assert jit(mg.grad(lambda x: op(x).sum()))(x).tolist() == [-2, 1, 4]
    with pytest.raises(RuntimeError, match=r"Helped.backward reads self\.\w+, which a later call"):
        jit(mg.grad(lambda x: (op(x) + op(3 * x)).sum()))(x)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jit(mg.hessian(lambda x: op(x).sum()))(x + 1)


@pytest.mark.parametrize(
    ("keep", "recall", "expected"),
    [
        (lambda op, x: op.stack.append(x), lambda op: op.stack.pop(), [-20, 10, 40]),
        (lambda op, x: setattr(op, "shape", x.shape), lambda op: np.ones(op.shape), [8, 8, 8]),
    ],
)
def test_state_on_self_that_serves_several_applications(x, keep, recall, expected):
    op = Helped(keep, recall)
    assert mg.grad(lambda x: (op(x) + op(3 * x)).sum())(x).tolist() == expected


def test_a_stack_on_self_is_not_popped_for_another_application(x):
    op = Helped(lambda op, x: op.stack.append(x), lambda op: op.stack.pop())
    with pytest.raises(RuntimeError, match=r"reads self\.stack"):
        (op(x) + op(mg.ones(3))).sum().backward()


def test_state_in_the_class_is_found_and_counts_are_not_state(x):
    class Cached(Helped):
        cache: ClassVar = {}

        def __init_subclass__(cls):
            raise AssertionError("a registry would get another entry")

    op = Cached(lambda op, x: op.cache.update(x=x), lambda op: op.cache["x"])
    with pytest.raises(RuntimeError, match=r"reads self\.cache"):
        (op(x) + op(3 * x)).sum().backward()
    op = Helped(lambda op, x: op.notes.update(calls=op.notes.get("calls", 0) + 1), lambda op: len(op.notes))
    assert mg.gradients((op(x) + op(3 * x)).sum(), x)[0].tolist() == [8, 8, 8]


class WithSlope(mg.Op):
    sigmoid: object

    def forward(self, x):
        return np.logaddexp(0, x), self.sigmoid(x)

    def backward(self, grad, out, x):
        return grad[0] * out[1]


@pytest.mark.parametrize("jit", [lambda f: f, mg.jit])
@pytest.mark.parametrize("inline", [False, True])
def test_a_result_that_only_backward_reads_has_its_derivative(jit, inline):
    op = WithSlope(lambda x: 1 / (1 + np.exp(-x)))
    op.inline = inline
    x = mg.tensor([0.0, 1.0])
    expected = special.expit(x.numpy()) * special.expit(-x.numpy())
    for f in (op, mg.vmap(op)):
        assert_allclose(jit(mg.hessian(lambda x: f(x)[0].sum()))(x).numpy(), np.diag(expected), rtol=1e-6)  # noqa: B023


@pytest.mark.parametrize("jit", [lambda f: f, mg.jit])
def test_or_else_the_second_derivative_raises_and_the_jvp_does_not(jit):
    def softplus(x):
        return WithSlope(lambda x: special.expit(np.asarray(x)))(x)[0]

    assert jit(lambda x: mg.jvp(softplus, (x,), (x + 1,))[1])(mg.zeros(())).item() == 0.5
    with pytest.raises(NotImplementedError, match=r"reads out\[1\] and ignores grad\[1\]"):
        jit(mg.hessian(softplus))(mg.zeros(()))


def test_a_write_that_ignores_the_read_only_flag_cannot_harm_a_large_argument():
    x = mg.zeros(1 << 19)
    custom(lambda x: (np.add.at(x, [0], 1), x)[1])(x)
    assert not x.any()
