"""A jitted module is a module, and copies of jitted objects work on the copy."""

import copy
import pickle

import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn


class Model(nn.Module):
    def __init__(self, jit):
        super().__init__()
        mg.random.seed(0)
        self.body = jit(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)))
        self.head = nn.Linear(4, 1)
        self.predict = jit(self.forward)

    def forward(self, x):
        return self.head(self.body(x))


X = mg.arange(12.0).reshape(3, 4) / 5


def trained(jit, step_jit):
    model = Model(jit)
    optimizer = mg.optim.SGD(model.parameters(), lr=0.1)

    @step_jit
    def step():
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()

    for _ in range(3):
        step()
    return model.state_dict() | {"result": model.eval()(X)}


@pytest.mark.parametrize("step_jit", [lambda f: f, mg.jit(strict=True)])
def test_a_jitted_member_is_trained_saved_and_switched(step_jit):
    expected, actual = trained(lambda f: f, lambda f: f), trained(mg.jit(strict=True), step_jit)
    assert list(actual) == list(expected)
    for name in expected:
        assert_allclose(actual[name].numpy(), expected[name].numpy(), atol=1e-5)


def test_it_shares_all_with_the_original():
    model = nn.Sequential(nn.Linear(4, 2), nn.ReLU())
    jitted = mg.jit(model, strict=True)
    assert isinstance(jitted, nn.Sequential) and jitted[0] is model[0] and repr(jitted) == repr(model)
    jitted(X)
    assert "runs as" in jitted.explain()
    jitted.eval().register_forward_hook(lambda module, args, output: output + 1)
    model[1] = nn.Tanh()
    assert not model.training
    assert_allclose(jitted(X).numpy(), (model[0](X).tanh() + 1).numpy(), atol=1e-6)
    assert type(type(jitted)(nn.ReLU())) is nn.Sequential


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_does_not_follow_the_original(clone):
    model = Model(mg.jit).eval()
    jitted = mg.jit(model)
    before = jitted(X).numpy()
    jitted_copy, plain_copy, method_copy = clone(jitted), clone(model), clone(model.predict)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert before.any() and not jitted(X).any()
    for f in (jitted_copy, plain_copy, plain_copy.predict, method_copy):
        assert_allclose(f(X).numpy(), before, atol=1e-6)
    assert "runs as" in jitted_copy.explain()


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_may_hold_its_own_or_an_ancestors_jitted_form(clone):
    plain = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 1)))
    model, last = copy.deepcopy(plain[:1]), copy.deepcopy(plain[1])
    model.fast = model[0].whole = last[0].whole = mg.jit(model, strict=True)
    model = clone(model.append(last)).eval()
    assert list(model.state_dict()) == list(plain.state_dict()) and repr(model) == repr(plain)
    assert len(list(model[1].parameters())) == 2
    for each in model, plain:
        nn.init.ones_(each[0].bias)
    for f in model, model.fast, model[0].whole, model[1][0].whole:
        assert_allclose(f(X).numpy(), plain(X).numpy(), atol=1e-5)
    assert "runs as" in model.fast.explain()


def test_two_jitted_modules_cannot_hold_each_other():
    model = Model(mg.jit)
    with pytest.raises(TypeError, match="inside each other"):
        model.body.whole = mg.jit(model)
    assert list(model.state_dict()) == list(Model(lambda f: f).state_dict())


def test_a_state_dict_needs_no_keys_for_the_jitted_form_of_a_member():
    saved, model = trained(lambda f: f, lambda f: f), Model(lambda f: f)
    model.fast, expected = mg.jit(model.body), saved.pop("result")
    model.load_state_dict(saved)
    assert_allclose(model.head(model.eval().fast(X)).numpy(), expected.numpy(), atol=1e-5)
