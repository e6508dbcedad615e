"""`check_op` catches a mistake in each property; and the strategies that go with it."""

import subprocess
import sys

import numpy as np
import pytest
from autograd.test_custom_ops import Softplus, custom
from hypothesis import find, given, settings
from hypothesis import strategies as st
from scipy import special

import minigrad as mg
from minigrad.autograd.trace import TRACE
from minigrad.compiler.frontend.deferred.trace import Deferring
from minigrad.core.op import Primitive
from minigrad.testing import check_op, strategies

X = np.array([[0.5, 1.0, 2.5], [1.5, 0.25, 2.0]])
SCALES, WEIGHT = np.array([1, 1, 1e-9]), mg.tensor(X, requires_grad=True)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_plain_op_has_every_property(dtype):
    checked = check_op(Softplus(2.0), X.astype(dtype), reference=lambda x: np.log1p(np.exp(2 * x)) / 2)
    assert (len(checked.passed), checked.skipped) == (9, {})


def test_an_op_in_scipy_is_checked_for_what_it_promises():
    checked = check_op(custom(special.j0, lambda grad, x: -grad * special.j1(x)), X, reference=special.j0)
    assert checked.skipped.keys() == {"second derivative"}
    assert "skipped second derivative: a backward rule works on arrays only" in repr(checked)


def test_a_wider_result_is_held_to_the_precision_of_its_inputs():
    op = custom(lambda x: x * np.sqrt(2), lambda grad, x: grad * np.sqrt(2), inline=True)
    assert op(mg.ones(2)).dtype == mg.float64
    assert not check_op(op, X.astype("float32"), reference=lambda x: x * 2**0.5).skipped


def test_integers_nests_and_random_draws():
    assert check_op(mg.argmax, X).passed == ("arguments untouched", "strided inputs", "vmap", "jit", "graph")
    assert check_op(mg.concatenate, [X, 2 * X], 1, reference=np.concatenate).skipped == {}
    state = mg.random.get_state().item()
    assert check_op(lambda x: x * mg.random.normal(size=x.shape), X).skipped.keys() == {"values", "vmap"}
    assert mg.random.get_state().item() == state


class Double(Primitive):
    def forward(self, x):
        return 2 * x

    def backward(self, grad, out, x):
        return 2 * grad

    def infer(self, x):
        return x


class BadlyBatched(Double):
    def batch(self, inputs, mapped):
        return self(mg.flip(inputs[0], 0))


class RightOnce(Double):
    """Its gradient is right, but not linear in `grad` as the tape sees it."""

    def backward(self, grad, out, x):
        return grad + (grad.detach() if isinstance(grad, mg.Tensor) else grad)


def writes(x):
    x *= 2
    return x


def in_memory_order(x):
    return x.ravel("K").reshape(x.shape)


def detached(x):
    return mg.asarray(x).detach()


MISTAKES = [
    ("arguments untouched", writes, None),
    ("arguments untouched", custom(writes), None),
    ("values", mg.exp, np.expm1),
    ("values", mg.exp, lambda x: np.exp(x)[None]),
    ("values", mg.exp, lambda x: (np.exp(x), x)),
    ("first derivative", custom(backward=lambda grad, x: 2.002 * grad), None),
    ("first derivative", custom(backward=lambda grad, x: None), None),
    ("first derivative", custom(backward=lambda grad, x: 2 * np.clip(grad, -5, 5)), None),
    ("first derivative", custom(lambda x: x * SCALES, lambda grad, x: grad * SCALES * [1, 1, 1.1]), None),
    ("first derivative", lambda x: x * custom(backward=lambda grad, x: grad)(WEIGHT), None),
    ("first derivative", lambda x: mg.tensor(x.numpy()), None),
    ("second derivative", custom(np.square, lambda grad, x: 2 * grad * detached(x)), None),
    ("second derivative", RightOnce(), None),
    ("strided inputs", custom(in_memory_order, lambda grad, x: grad), None),
    ("vmap", BadlyBatched(), None),
    ("jit", lambda x: x + isinstance(TRACE.get(), Deferring), None),
]


@pytest.mark.parametrize(("label", "op", "reference"), MISTAKES)
def test_a_planted_mistake_is_named(label, op, reference):
    error = mg.GradientError if "derivative" in label else AssertionError
    with pytest.raises(error, match=f"fails the check of {label}: "):
        check_op(op, X, reference=reference)


def test_a_wrong_jvp_is_named(monkeypatch):
    monkeypatch.setattr("minigrad.testing.contract.jvp", lambda f, x, t: mg.jvp(f, x, [1.001 * each for each in t]))
    with pytest.raises(AssertionError, match="exp fails the check of jvp"):
        check_op(mg.exp, X)


@settings(max_examples=10)
@given(strategies.tensors(), st.data())
def test_check_op_on_drawn_cases(x, data):
    axis, index = data.draw(strategies.axes(x.ndim)), data.draw(strategies.indices(x.shape))

    def function(x):
        return x.sum(axis), x[index]

    assert not check_op(function, x, reference=function).skipped


@settings(max_examples=40)
@given(st.sampled_from([mg.float16, mg.bfloat16, mg.float64, mg.uint8, mg.int64]), st.data())
def test_tensors_are_as_asked(dtype, data):
    x = data.draw(strategies.tensors((2, 2), dtype, low=-1, high=6, unique=True))
    values = x.numpy().astype(float)
    assert (x.shape, x.dtype, np.unique(values).size) == ((2, 2), dtype, 4)
    assert values.min() >= -1 and values.max() <= 6


def test_the_strategies_reach_the_odd_cases():
    assert find(strategies.tensors(), lambda x: not x.size).size == 0
    assert find(strategies.axes(2, several=False), lambda axis: axis < 0) == -1
    assert find(strategies.indices((3,)), lambda index: any(np.ndim(part) == 2 for part in index))


def test_hypothesis_is_needed_only_for_the_strategies():
    script = "import sys; sys.modules['hypothesis'] = None; from minigrad.testing import check_op, strategies"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install hypothesis" in done.stderr


def test_what_a_file_does_not_keep_fails_the_check_of_the_graph():
    class Forgetful(mg.Op):
        table: dict

        def forward(self, x):
            return x + (self.table is original)

    original = {}
    with pytest.raises(AssertionError, match=r"check of graph: result 0 is 0 at \[0\], but 1 in eager mode"):
        check_op(Forgetful(original), np.arange(3))
