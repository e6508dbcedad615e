"""Programs written from the manual alone: each learns, compiles whole, and has the right gradients."""

from types import SimpleNamespace

import numpy as np
import pytest
from jit_checks import assert_same, compilations, eager, strict

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(1, 4, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(16, 4))
        self.decode = nn.Sequential(nn.Linear(2, 16), nn.Unflatten(1, (4, 2, 2)), nn.ConvTranspose2d(4, 1, 2, 2))

    def forward(self, x):
        mean, log_var = mg.split(self.encode(x), 2, axis=1)
        logits = self.decode(mg.random.normal(mean, mg.exp(log_var / 2)))
        divergence = (mean**2 + log_var.exp() - log_var - 1).sum() / 2
        return (F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + divergence) / x.shape[0]

    def batch(self, rng):
        """Images with one bright row."""
        return ((rng.integers(4, size=(16, 1, 1, 1)) == np.indices((4, 4))[0]).astype("float32"),)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.attend, self.out = nn.Linear(2, 4), nn.Linear(4, 1, bias=False), nn.Linear(8, 2)

    def forward(self, x, edges, labels):
        nodes, source, target = x.shape[0], edges[0], edges[1]
        messages = self.message(x)[source]
        scores = self.attend(messages)
        top = mg.scatter_max(mg.full((nodes, 1), -np.inf), target[:, None], scores.detach(), 0)
        weights = mg.exp(scores - top[target])
        weights = weights / mg.scatter_add(mg.zeros((nodes, 1)), target[:, None], weights, 0)[target]
        attended = mg.scatter_add(mg.zeros((nodes, 4)), target[:, None], weights * messages, 0)
        largest = mg.scatter_max(mg.zeros((nodes, 4)), target[:, None], messages, 0)
        return F.cross_entropy(self.out(mg.concatenate([attended, largest], 1)), labels)

    def batch(self, rng, nodes=20):
        """Has the node a neighbour whose first feature is large?"""
        x, edges = rng.normal(size=(nodes, 2)).astype("float32"), rng.integers(nodes, size=(2, 2 * nodes))
        return x, edges, np.isin(np.arange(nodes), edges[1, x[edges[0], 0] > 0.5]).astype(int)


class Policy(nn.Module):
    """Keeps a walker on a ledge. Episodes are padded with rewards of zero, so that they have one shape."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Linear(1, 2)

    def forward(self, places, actions, rewards):
        discounts = 0.9 ** mg.arange(rewards.shape[0])
        returns = mg.cumsum(rewards * discounts, reverse=True) / discounts
        chosen = mg.take_along_axis(F.log_softmax(self.logits(places)), actions[:, None], 1)[:, 0]
        return -(chosen * returns).sum()

    def batch(self, rng):
        place, steps = rng.choice([-1, 1]), []
        while abs(place) < 2 and len(steps) < 6:
            action = mg.random.categorical(self.logits([float(place)])).item()
            steps.append((place, action, -float(place * (2 * action - 1) > 0)))
            place += 2 * action - 1
        places, actions, rewards = np.pad(np.array(steps, "float32"), ((0, 6 - len(steps)), (0, 0))).T
        return places[:, None], actions.astype(int), rewards


def training(kind, jit=eager):
    mg.random.seed(0)
    model, rng = kind(), np.random.default_rng(0)
    optimizer = mg.optim.Adam(model.parameters(), lr=0.05)

    @jit
    def step(*batch):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return SimpleNamespace(model=model, step=step, next=lambda **size: step(*model.batch(rng, **size)))


def has_learnt(model, losses):
    if isinstance(model, Policy):
        return bool(F.softmax(model.logits([[-1.0], [1.0]]))[[0, 1], [1, 0]].min() > 0.85)
    return np.mean(losses[-10:]) < 0.6 * np.mean(losses[:3])


@pytest.mark.native
@pytest.mark.parametrize("kind", [VAE, GraphNetwork, Policy])
def test_it_learns_in_native_code_as_it_does_eagerly(kind):
    plain = training(kind)
    expected = [plain.next().item() for _ in range(5)]
    fast = training(kind, strict)
    losses = [fast.next().item() for _ in range(150)]
    np.testing.assert_allclose(losses[:5], expected, rtol=1e-4)
    assert has_learnt(fast.model, losses)
    assert "NumPy" not in fast.step.explain() and compilations(fast.step) == 1


@pytest.mark.parametrize(
    ("kind", "first"), [(VAE, "encode.0.weight"), (GraphNetwork, "message.weight"), (Policy, "logits.weight")]
)
def test_gradients(kind, first):
    model = training(kind).model.requires_grad_(False)
    model.get_parameter(first).requires_grad_()
    batch = model.batch(np.random.default_rng(0))
    assert mg.gradcheck(lambda: model(*batch))


def test_one_trace_serves_graphs_of_any_size():
    model, rng = training(GraphNetwork).model, np.random.default_rng(0)
    axes = {"x": {0: "nodes"}, "edges": [1], "labels": {0: "nodes"}}
    graph = mg.Graph.trace(model, *model.batch(rng), dynamic_axes=axes)
    for nodes in 1, 7:
        batch = model.batch(rng, nodes)
        assert graph.run(*batch)["output"] == model(*batch).item()


@pytest.mark.parametrize("scatter", [mg.scatter, mg.scatter_add, mg.scatter_max])
@pytest.mark.parametrize(("axis", "shape"), [(0, (-1, 1)), (1, (1, -1))])
def test_scattering_slices_is_scattering_their_elements(scatter, axis, shape):
    rng = np.random.default_rng(0)
    indices = np.reshape([2, 0, -1, 2, 0], shape)
    x, values = (rng.integers(3, size=size).astype("float32") for size in [(3, 3), (5, 3) if axis == 0 else (3, 5)])
    values[1, 1] = np.nan

    def with_gradients(indices):
        y, pull = mg.vjp(lambda x, values: scatter(x, indices, values, axis), x, values)
        return [y.detach(), *pull(mg.arange(9.0).reshape(3, 3))]

    assert_same(strict(with_gradients)(indices), with_gradients(np.broadcast_to(indices, values.shape)))
    with pytest.raises(IndexError, match=f"{scatter.__name__}: index 3"):
        with_gradients(indices + 1)


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float64"])
def test_scatter_max_is_native(dtype):
    rng = np.random.default_rng(0)
    x, values = (rng.integers(-2, 3, size).astype(dtype) for size in [(4, 19), (9, 19)])
    indices, f = rng.integers(4, size=(9, 19)), strict(lambda *inputs: mg.scatter_max(*inputs, 0))
    result = f(x, indices, values)
    np.maximum.at(x, (indices, np.arange(19)), values)
    assert result.tolist() == x.tolist() and "NumPy" not in f.explain()


@pytest.mark.native
def test_explain_starts_with_what_is_not_native_and_calls_a_copy_a_copy():
    f = strict(lambda x: mg.cumprod(mg.concatenate([x, x])))
    f(mg.ones(3))
    assert f.explain().splitlines()[0].endswith("with cumprod in NumPy") and "cast" not in f.explain()
