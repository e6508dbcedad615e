"""The ways that eager ops take only at some sizes, layouts or values give what the plain ones do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch

import minigrad as mg
import minigrad.nn.functional as F

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.5, -1e-42]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def with_gradient(lib, function, x, weights):
    x = lib.tensor(x, requires_grad=True)
    y = function(x)
    y.backward(lib.tensor(weights))
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shapes", [((90, 70), (90, 70)), ((70,), (90, 1)), ((2, 90, 70), ()), ((), (70,)), ((), ())])
def test_a_large_where_keeps_every_bit(rng, shapes, dtype):
    condition = rng.random((70, 90)).T < 0.5
    for scalar in SPECIAL:
        a, b = (rng.choice(SPECIAL, shape).astype(dtype) if shape else np.array(scalar, dtype) for shape in shapes)
        assert mg.where(condition, *map(mg.tensor, (a, b))).numpy().tobytes() == np.where(condition, a, b).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "complex64"])
@pytest.mark.parametrize("spread", ["distinct", "even", "skewed", "all alike", "negative"])
@pytest.mark.parametrize("axis", [0, 1])
def test_many_rows_are_added_at_their_indices(rng, spread, axis, dtype):
    size = 70_000 if spread == "distinct" else 50
    indices = {
        "distinct": rng.permutation(size)[:2001],
        "even": rng.integers(size, size=2001),
        "skewed": rng.zipf(1.3, 2001) % size,
        "all alike": np.full(2001, 7),
        "negative": rng.integers(-size, size, 2001),
    }[spread]
    expected, rows = np.ones((size, 9), dtype), rng.integers(-9, 9, (2001, 9)).astype(dtype)
    result = mg.scatter_add(*[x.swapaxes(0, axis) for x in (expected, indices[:, None], rows)], axis)
    np.add.at(expected, indices, rows)
    assert_array_equal(result.numpy().swapaxes(0, axis), expected)


def test_a_frequent_row_of_an_embedding_gets_an_accurate_gradient():
    table = mg.zeros((3, 9), requires_grad=True)
    F.embedding(np.ones((500, 200), int), table).backward(mg.full((500, 200, 9), 0.1))
    assert_allclose(table.grad.numpy(), np.broadcast_to([[0], [1e4], [0]], (3, 9)), rtol=1e-6)


@pytest.mark.parametrize("lowest", [0, -80])
def test_many_elements_are_taken_along_an_axis(rng, lowest):
    x, weights = rng.normal(size=(3, 80, 20)), rng.normal(size=(3, 90, 20))
    indices = rng.integers(lowest, 80, weights.shape)
    ours = with_gradient(mg, lambda x: mg.take_along_axis(x, indices, 1), x, weights)
    for pair in zip(ours, with_gradient(torch, lambda x: x.gather(1, torch.tensor(indices % 80)), x, weights)):
        assert_allclose(*pair)
    indices[0, 0, 0] = 80
    with pytest.raises(IndexError, match="80"):
        mg.take_along_axis(x, indices, 1)


@pytest.mark.parametrize("name", ["hardswish", "silu", "gelu"])
def test_a_large_activation_keeps_the_memory_order(rng, name):
    x, weights = 3 * rng.standard_normal((2, 50, 30, 31), np.float32)
    x[0, 0, :4] = -3, 3, 2000, -2000

    def results(lib, module):
        return with_gradient(lib, lambda x: getattr(module, name)(x.swapaxes(0, 1)).swapaxes(0, 1), x, weights)

    for pair in zip(results(mg, F), results(torch, torch.nn.functional)):
        assert_allclose(*pair, rtol=1e-5, atol=1e-5)
    assert results(mg, F)[0].flags.c_contiguous


def test_a_row_is_normalized_alike_beside_one_far_from_zero(rng):
    x = rng.standard_normal((2, 100), np.float32)
    far = x + np.float32([[0], [1e5]])
    assert_array_equal(F.layer_norm(far, 100)[0].numpy(), F.layer_norm(x, 100)[0].numpy())
    assert_allclose(F.layer_norm(far, 100).numpy(), F.layer_norm(far.astype(float), 100).numpy(), atol=1e-6)


def test_logsumexp_shares_its_gradient_among_huge_terms():
    x = np.float32([[1e30, 1e30, 0], [-np.inf] * 3, [0, -np.inf, 0]])
    for rows in [0], [0, 1, 2]:
        gradient = mg.grad(lambda x: mg.logsumexp(x, 1).sum())(x[rows])
        assert_array_equal(gradient.numpy(), np.array([[0.5, 0.5, 0], [0, 0, 0], [0.5, 0, 0.5]])[rows])


@pytest.mark.parametrize("use", [lambda x, n: x.reshape(n, 4), lambda x, n: x.sum(n), lambda x, n: x[:n]])
def test_a_remembered_op_does_not_serve_an_equal_argument_of_another_type(use):
    use(x := mg.ones((2, 2)), 1)
    with pytest.raises(TypeError, match="must be an integer"):
        use(x, 1.0)


@pytest.mark.parametrize("shape", [(8, 12, 20, 18), (3, 8, 31, 37)])
@pytest.mark.parametrize("order", [(1, 2, 3, 0), (0, 2, 3, 1), (1, 2, 0, 3)])
def test_sums_and_group_norm_of_large_images_in_any_memory_order(rng, shape, order):
    x, weights = rng.standard_normal((2, *[shape[axis] for axis in order]), np.float32)
    back = np.argsort(order).tolist()

    def results(lib, module):
        def function(x):
            x = x.permute(back)
            return (module.group_norm(x, 4) + x.sum((2, 3), keepdims=True) / 30).permute(order)

        return with_gradient(lib, function, x, weights)

    for pair in zip(results(mg, F), results(torch, torch.nn.functional)):
        assert_allclose(*pair, atol=1e-5)


def test_a_large_gradient_that_two_inputs_share_is_not_added_to_in_place(rng):
    a, b = (mg.zeros(20_000, requires_grad=True) for _ in range(2))
    weights = rng.standard_normal(20_000, np.float32)
    ((2 * a + 4 * a + (a + b)) * weights).sum().backward()
    assert_array_equal(b.grad.numpy(), weights)
    assert_allclose(a.grad.numpy(), 7 * weights, rtol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"momentum": 0.9}, {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}])
def test_sgd_gives_the_same_bits_in_place_and_leaves_what_others_hold(rng, settings):
    start, *grads = rng.standard_normal((4, 301, 250), np.float32)
    alone, shared = (mg.tensor(start, requires_grad=True) for _ in range(2))
    optimizer = mg.optim.SGD([alone, shared], 0.1, **settings)
    for grad in grads:
        alone.grad, shared.grad = mg.tensor(grad), mg.tensor(grad)
        held = shared.numpy()
        before = held.copy()
        optimizer.step()
        assert_array_equal(held, before)
        assert_array_equal(alone.grad.numpy(), grad)
        assert_array_equal(alone.numpy(), shared.numpy())
