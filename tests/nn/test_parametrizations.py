"""Weight norm, spectral norm and parametrizations, against PyTorch's."""

import copy
import operator
import pickle

import numpy as np
import pytest
from jit_checks import assert_same, compilations, eager, strict, way
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from minigrad import nn
from minigrad.nn.utils import parametrizations, parametrize

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")

X = np.random.default_rng(0).normal(size=(4, 2, 5))
REMOVERS = {
    "weight_norm": lambda utils, layer: utils.remove_weight_norm(layer),
    "spectral_norm": lambda utils, layer: utils.remove_spectral_norm(layer),
    "parametrizations.weight_norm": lambda utils, layer: utils.parametrize.remove_parametrizations(layer, "weight"),
    "parametrizations.spectral_norm": lambda utils, layer: utils.parametrize.remove_parametrizations(layer, "weight"),
}
every_norm = pytest.mark.parametrize("name", REMOVERS)


def pair(name, kind="Conv1d", **options):
    ours, theirs = (
        operator.attrgetter(name)(lib.nn.utils)(getattr(lib.nn, kind)(2, 3, 2, dtype=lib.float64), **options)
        for lib in (mg, torch)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def train(lib, layer, wrapper=eager):
    optimizer = lib.optim.SGD(layer.parameters(), lr=0.1)

    @wrapper
    def step(x):
        optimizer.zero_grad()
        (layer(x) * layer(x + 1)).sin().mean().backward()
        optimizer.step()

    for _ in range(4):
        step(lib.tensor(X))
    assert wrapper is eager or (way(step), compilations(step)) == ("whole", 1)


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for a, b in zip(ours.state_dict().values(), theirs.state_dict().values()):
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-9, strict=True)


@every_norm
@pytest.mark.parametrize(("kind", "options"), [("Conv1d", {"dim": 1}), ("ConvTranspose1d", {"dim": None})])
def test_training_and_removing_follow_pytorch(name, kind, options):
    ours, theirs = pair(name, kind, **options)
    for lib, layer in (mg, ours), (torch, theirs):
        train(lib, layer)
        layer.eval()(lib.tensor(X))
    assert_same_state(ours, theirs)
    for lib, layer in (mg, ours), (torch, theirs):
        REMOVERS[name](lib.nn.utils, layer)
        train(lib, layer.train())
    assert_same_state(ours, theirs)
    assert type(ours) is getattr(nn, kind) and not ours._hooks


@pytest.mark.large
@every_norm
def test_they_compile_whole(name):
    ours, theirs = pair(name)
    train(mg, ours, strict)
    train(torch, theirs)
    assert_same_state(ours, theirs)
    assert_same(mg.jit(ours.eval())(mg.tensor(X)), ours(mg.tensor(X)))


@every_norm
def test_copies_and_pickles_go_their_own_way(name):
    ours, theirs = pair(name)
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    REMOVERS[name](nn.utils, ours)
    train(torch, theirs)
    for each in copies:
        train(mg, each)
        assert_same_state(each, theirs)
        assert_same(mg.vmap(each.eval())(mg.tensor(X)), each(mg.tensor(X)))


def test_the_newer_weight_norm_loads_the_older_keys_and_takes_an_assignment():
    older, newer = (
        nn.Sequential(norm(nn.Linear(5, 3))) for norm in (nn.utils.weight_norm, parametrizations.weight_norm)
    )
    newer.load_state_dict(older.state_dict())
    assert_same(newer(X), older(X))
    newer[0].weight = mg.full((3, 5), 2.0)
    assert_allclose(newer[0].weight.numpy(), 2, rtol=1e-6)
    with pytest.raises(AttributeError, match="computed"):
        older[0].weight = mg.ones((3, 5))


def test_parametrizations_stack_and_keep_the_parameter():
    layer = nn.Linear(2, 2)
    original, values = layer.weight, layer.weight.numpy()
    for each in nn.Tanh(), nn.ReLU():
        parametrize.register_parametrization(layer, "weight", each)
    assert layer.parametrizations.weight.original is original and parametrize.is_parametrized(layer)
    assert_allclose(layer.weight.numpy(), np.tanh(values).clip(0), rtol=1e-6)
    with pytest.raises(ValueError, match=r"shape \(2,\), not float32 of shape \(1,\)"):
        parametrize.register_parametrization(layer, "bias", nn.GLU())
    assert not parametrize.is_parametrized(layer, "bias")
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    assert layer.weight is original and original.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: nn.utils.weight_norm(nn.utils.weight_norm(layer)), "no plain parameter 'weight'"),
        (lambda layer: nn.utils.spectral_norm(layer, n_power_iterations=0), "positive"),
        (lambda layer: nn.utils.remove_weight_norm(nn.utils.spectral_norm(layer)), "no weight_norm"),
        (lambda layer: parametrizations.weight_norm(layer, "scale"), "no parameter or buffer 'scale'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(nn.Linear(2, 2))


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("write", [nn.init.zeros_, lambda w: w.data.normal_(), lambda w: w[0].add_(1)])
def test_a_write_to_a_computed_weight_raises(write, wrap):
    layer = nn.utils.weight_norm(nn.Linear(2, 2))
    read = wrap(lambda: layer.weight)
    for _ in range(2):
        with pytest.raises(TypeError, match="initialize the layer before"), mg.no_grad():
            write(read())
