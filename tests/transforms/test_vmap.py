"""`vmap` against loops. The table of ops does so for each op."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.core.op import Primitive

rng = np.random.default_rng(0)


def test_axes_can_be_nested_shared_and_negative():
    a, b, c = rng.normal(size=(2, 3)), rng.normal(size=2), rng.normal(size=3)
    f = mg.vmap(lambda p, scale: (p["a"] * p["b"] * scale, p["b"]), ({"a": -1, "b": None},), (1, None))
    product, shared = f({"a": a, "b": b}, scale=c)
    assert_allclose(product, a * b[:, None] * c)
    assert shared is b


def test_levels_nest_and_close_over_each_other():
    a, b = mg.tensor(rng.normal(size=(3, 4))), mg.tensor(rng.normal(size=(5, 4)))
    assert_allclose(mg.vmap(lambda u: mg.vmap(lambda v: u @ v)(b))(a), a @ b.T)
    assert_allclose(mg.vmap(lambda u: mg.vmap(lambda v: u.sum())(b))(a), np.tile(a.numpy().sum(1), (5, 1)).T)
    slopes = mg.vmap(lambda u: mg.vmap(mg.jacobian(lambda v: v * u))(b))(a)
    assert_allclose(slopes, np.broadcast_to((a.numpy()[:, None] * np.eye(4))[:, None], (3, 5, 4, 4)))


def test_per_example_gradients_of_a_model():
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    x, y = mg.random.normal(size=(6, 4)), mg.random.randint(3, size=6)

    def loss(params, x, y):
        return F.cross_entropy(mg.functional_call(model, params, (x[None],)), y[None])

    found = mg.vmap(mg.grad(loss), (None, 0, 0))(model.state_dict(), x, y)
    for at in range(6):
        expected = mg.gradients(F.cross_entropy(model(x[at]), y[at]), model.parameters())
        for each, one in zip(found.values(), expected, strict=True):
            assert_allclose(each[at].numpy(), one.numpy(), atol=1e-6)


def test_backward_reaches_what_the_function_closes_over():
    model, x = nn.Linear(4, 2), mg.random.normal(size=(3, 4))
    looped, mapped = (mg.gradients(f(x).tanh().sum(), model.weight)[0] for f in (model, mg.vmap(model)))
    assert_allclose(mapped.numpy(), looped.numpy(), atol=1e-6)


def test_a_tensor_made_inside_can_be_written():
    def f(x, at):
        z = mg.zeros(3)
        z[at] = x
        z += 1
        return z

    assert mg.vmap(f)(mg.tensor([5.0, 7.0]), mg.tensor([0, 2])).tolist() == [[6, 1, 1], [1, 1, 8]]


def test_random_draws_differ_by_example_and_follow_the_seed():
    f = mg.vmap(mg.vmap(lambda x: x + mg.random.uniform(size=2)))
    runs = []
    for variant in f, mg.jit(f, strict=True):
        mg.random.seed(1)
        runs.append([variant(mg.zeros((3, 4))).tolist() for _ in range(2)])
    assert runs[0] == runs[1]
    assert len(np.unique(runs[0])) == 2 * 3 * 4 * 2


def test_a_custom_op_is_run_for_each_example():
    class Halves(mg.Op):
        def forward(self, x, scale):
            assert x.shape == (4,)
            return x[:2] * scale, x[2:].argmax()

        def backward(self, grad, out, x, scale):
            return np.concatenate([grad[0] * scale, np.zeros_like(grad[0])]), None

    x = mg.arange(8.0).reshape(2, 4)
    assert [y.tolist() for y in mg.vmap(lambda x: Halves()(x, 2))(x)] == [[[0, 2], [8, 10]], [1, 1]]
    assert mg.vmap(mg.grad(lambda x: Halves()(x, 2)[0].sum()))(x).tolist() == [[2, 2, 0, 0]] * 2
    assert mg.jacobian(lambda x: Halves()(x, 2)[0])(x[0]).tolist() == [[2, 0, 0, 0], [0, 2, 0, 0]]


def test_the_number_of_ops_does_not_grow_with_the_batch(monkeypatch):
    def f(x, at):
        y = mg.concatenate([x.T @ x, x]).cumsum(0)
        y[at] = mg.topk(x, 2).values.max()
        return F.cross_entropy(y[::2].reshape(-1, 3).tanh(), mg.stack([at, at, at]))

    runs, run = [], Primitive._run
    monkeypatch.setattr(Primitive, "_run", lambda op, *inputs: runs.append(op) or run(op, *inputs))
    counts = []
    for size in 2, 20:
        x, at = mg.ones((size, 3, 3)), mg.ones(size, "int64")
        runs.clear()
        mg.vmap(mg.grad(f))(x, at)
        counts.append(len(runs))
    assert counts[0] == counts[1]


def test_an_empty_batch():
    assert mg.vmap(lambda x: (x @ x.T).sum(0))(mg.zeros((0, 2, 3))).shape == (0, 2)


def test_a_write_to_outside_state_raises_and_changes_nothing():
    total = mg.zeros(())

    def f(x):
        total[...] = x

    with pytest.raises(RuntimeError, match="from outside"):
        mg.vmap(f)(mg.ones(3))
    assert total.item() == 0


def leak():
    kept = []
    mg.vmap(kept.append)(mg.ones(2))
    return kept[0] + 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.vmap(mg.add)(mg.ones(2), mg.ones(3)), ValueError, r"\[2, 3\]"),
        (lambda: mg.vmap(mg.exp, None)(mg.ones(2)), ValueError, "one number of examples"),
        (lambda: mg.vmap(mg.exp, 1)(mg.ones(2)), mg.AxisError, "vmap: axis 1"),
        (lambda: mg.vmap(mg.exp, (0, 0))(mg.ones(2)), ValueError, "in_axes"),
        (lambda: mg.vmap(mg.exp, 0, None)(mg.ones(2)), ValueError, "out_axes"),
        (lambda: mg.vmap(mg.add)(mg.ones((2, 3)), mg.ones((2, 4))), ValueError, r"\(3,\) and \(4,\)"),
        (lambda: mg.vmap(lambda x: x if x > 0 else -x)(mg.ones(2)), TypeError, "branching.*each example"),
        (lambda: mg.vmap(lambda x: x.numpy())(mg.ones(2)), TypeError, "each example"),
        (lambda: mg.vmap(lambda x: x[x > 1])(mg.arange(4).reshape(2, 2)), ValueError, "differs by example"),
        (lambda: mg.vmap(lambda x: x.backward())(mg.ones(2, requires_grad=True)), TypeError, "mg.grad"),
        (lambda: mg.vmap(lambda x: x.requires_grad_(False))(mg.ones(2)), RuntimeError, "detach"),
        (leak, RuntimeError, "has ended"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
