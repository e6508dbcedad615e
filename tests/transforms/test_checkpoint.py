"""`checkpoint` against the same function without it."""

import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn


def plainly(f, *args):
    return f(*args)


def test_gradients_draws_and_writes_are_those_of_a_plain_call():
    def run(call):
        mg.random.seed(0)
        layer, own, counter, calls = nn.Linear(4, 4), mg.random.default_rng(1), mg.zeros(()), []

        def block(x, scale):
            calls.append(None)
            counter[...] += 1
            return {"y": layer(x).tanh() * mg.random.bernoulli(0.7, x.shape) * own.uniform() * counter * scale}

        x, scale = mg.random.normal(size=(3, 4)).requires_grad_(), np.full(4, 2, np.float32)
        loss = call(block, call(block, x, scale)["y"], scale)["y"].sum()
        scale[:] = 0
        with mg.no_grad():
            layer.weight *= 3  # the tape must keep the old value
        loss.backward()
        return len(calls), [x.grad, layer.weight.grad, layer.weight, counter, mg.random.uniform(), own.uniform()]

    (calls, actual), (_, expected) = run(mg.checkpoint), run(plainly)
    assert calls == 4
    for a, b in zip(actual, expected):
        assert_array_equal(a.numpy(), b.numpy())


def test_intermediate_values_are_not_kept():
    def chain(x):
        for _ in range(20):
            x = mg.sin(x)
        return x

    x, held = mg.ones(100_000, requires_grad=True), []
    for call in mg.checkpoint, plainly:
        tracemalloc.start()
        y = call(chain, x)
        held.append(tracemalloc.get_traced_memory()[0] / (4 * y.size))
        tracemalloc.stop()
    assert held[0] < 1.5 and held[1] > 19


@pytest.mark.parametrize("transform", [mg.hessian, mg.vmap, lambda f: mg.jit(mg.grad(f), strict=True)])
def test_it_nests_and_composes_with_transforms(transform):
    def f(call):
        return lambda x: call(lambda u: call(mg.sin, u * x) ** 2, x).sum()

    x = np.array([0.3, 0.7])
    assert_allclose(transform(f(mg.checkpoint))(x), transform(f(plainly))(x))


def test_a_function_that_changes_its_mind_is_an_error():
    functions = iter([mg.sin, mg.cos])
    y = mg.checkpoint(lambda x: next(functions)(x), mg.ones((), requires_grad=True))
    with pytest.raises(RuntimeError, match="something else"):
        y.backward()


def test_arrays_inside_the_arguments_may_change_afterwards():
    w, batch = mg.ones(2, requires_grad=True), {"x": np.array([2.0, 3.0])}
    loss = mg.checkpoint(lambda w, batch: (w * batch["x"]).sum(), w, batch)
    batch["x"][:] = 50
    assert mg.gradients(loss, w)[0].tolist() == [2, 3]


def test_python_state_that_has_changed_is_no_silent_error():
    x = mg.tensor([0.5, 1.0], requires_grad=True)
    late = [mg.checkpoint(lambda x: mg.sin(k * x), x) for k in (1.0, 2.0)]  # noqa: B023
    rng = np.random.default_rng(0)
    for y in late[0], mg.checkpoint(lambda x: x * rng.random(2), x):
        with pytest.raises(RuntimeError, match=r"did something else.*loop's variable"):
            y.sum().backward()
    assert mg.gradients(late[1].sum(), x)[0].tolist() == (2 * mg.cos(2 * x)).tolist()


def test_a_second_run_that_differs_in_one_element_raises():
    x, weights = mg.ones(10_000, requires_grad=True), np.ones(10_000, "float32")
    y = mg.checkpoint(lambda x: x * weights, x)
    weights[4321] = 2
    with pytest.raises(RuntimeError, match="did something else"):
        y.sum().backward()


@pytest.mark.parametrize("observer", [mg.profile, mg.detect_anomaly])
def test_it_saves_its_memory_under_an_observer(observer):
    x, inner = mg.full(3, 0.5, requires_grad=True), []

    def f(x):
        inner.append(weakref.ref((y := mg.sin(x))._data))
        return mg.sin(y)

    with observer():
        y = mg.checkpoint(f, x)
        assert inner[0]() is None
        y.sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), np.cos(np.sin(0.5)) * np.cos(0.5), rtol=1e-6)


def test_a_tensor_left_by_a_failed_call_does_not_keep_the_arguments_alive():
    x, left = mg.ones(3), []

    def f(x):
        left.append(x * 2)
        raise KeyError

    with pytest.raises(KeyError):
        mg.checkpoint(f, x)
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_a_backward_pass_inside_the_function_counts_once():
    x, w = mg.ones(3, requires_grad=True), mg.ones(3, requires_grad=True)

    def f(x):
        (w * 2).sum().backward()
        return mg.sin(x)

    mg.checkpoint(f, x).sum().backward()
    assert_array_equal(w.grad.numpy(), 2)
