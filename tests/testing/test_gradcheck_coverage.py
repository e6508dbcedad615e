"""A pass covers all that was handed in, and the checker leaves all of it as it was."""

import random
import sys
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np
import pytest
from scipy import sparse
from testing import rules
from testing.rules import Sine, check, jax, jax_sine, torch, torch_op, torch_sine

import minigrad as mg

X = np.array([0.3, -1.2, 0.7])
T = torch.tensor(X)
FRAMEWORKS = {"minigrad": (mg.tensor, Sine), "torch": (torch.tensor, torch_sine), "jax": (jax.numpy.asarray, jax_sine)}
Pair = namedtuple("Pair", "w rest")
failure = partial(rules.failure, max_evaluations=80)  # wording a finding takes far more


def large(*values):
    return [pytest.param(each, marks=pytest.mark.large) for each in values]


@dataclass(frozen=True, slots=True)
class Record:
    w: object
    rate: float = 0.5


class Plain:
    def __init__(self, w):
        self.w = w


@jax.tree_util.register_pytree_node_class
class JaxModel(Plain):
    factor = 1.0

    def __call__(self, x, scale=1):
        return scale * x * jax_sine(self.factor)(self.w)

    def tree_flatten(self):
        return (self.w,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class TorchModel(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.w, self.sine = torch.nn.Parameter(T + 1), torch_sine(factor)
        self.frozen, self.unused = torch.nn.Parameter(T + 2, requires_grad=False), torch.nn.Parameter(T + 3)

    def forward(self, x, scale=1):
        return scale * x * self.sine(self.w) + self.frozen


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("box", [Record, *large(Plain, partial(Pair, rest=None))])
def test_arrays_are_found_in_any_box(framework, box):
    array, sine = FRAMEWORKS[framework]
    assert failure(lambda x, p: x * sine(2.0)(p.w), array(X), box(array(X))).input == "p.w"
    assert failure(lambda x: (x + 1, box(sine(2.0)(x))), array(X)).input == "x"


def test_the_report_lists_what_is_checked_and_what_is_not():
    report = mg.gradcheck(lambda x, p, n, *, y: x * p.w * p.rate * y, X, Record(X), 3, kwargs={"y": X})
    assert report.checked == ("x", "p.w", "y") and list(report.skipped) == ["p.rate"]
    assert "checked: x, p.w, y\nskipped p.rate: it is taken for a setting" in str(report)


BEHIND = [lambda m: lambda x: m(x), lambda m: partial(m, scale=2), *large(lambda m: m, lambda m: m.__call__)]


@pytest.mark.parametrize("behind", BEHIND)
def test_the_parameters_of_a_torch_module(behind):
    assert failure(behind(TorchModel(2.0)), T).input.endswith("w")
    report = mg.gradcheck(behind(TorchModel()), T)
    assert [name.removeprefix("m.") for name in [*report.checked, *report.skipped]][1:4] == ["w", "frozen", "unused"]


@pytest.mark.parametrize("behind", BEHIND)
def test_the_parameters_of_a_jax_module(behind):
    model = JaxModel(jax.numpy.asarray(X))
    assert len(mg.gradcheck(behind(model), model.w + 1).checked) == 2


@pytest.mark.large
def test_a_wrong_jax_module_never_passes(monkeypatch):
    monkeypatch.setattr(JaxModel, "factor", 2.0)
    model, x = JaxModel(jax.numpy.asarray(X)), jax.numpy.ones(3)
    assert failure(lambda x: model(x), x).input == "model.w"
    assert failure(lambda m, x: m(x), model, x).input == "m.w"
    assert check(jax.jit(lambda x: model(x)), x).verdict == "inconclusive"


def test_an_input_that_the_function_finds_by_itself():
    model = TorchModel(2.0)
    failure(lambda w: model(T), model.w)
    failure(lambda w: model(T), model.w, wrt="w")
    failure(lambda: model(T))
    assert "ignores" in check(lambda x: torch_sine(2.0)(T), T.clone()).message


def test_wrt():
    model, sine = TorchModel(2.0), Sine(2.0)
    assert mg.gradcheck(model, T, wrt="x").skipped["w"] == "wrt leaves it out"
    assert failure(model, T, wrt=[model.w]).checked == ("w",)
    assert mg.gradcheck(model, T, wrt="frozen")
    assert mg.gradcheck(lambda a, b: a["k"] * sine(b), {"k": X}, X, wrt=0).checked == ("a['k']",)
    failure(lambda a, rate: a * sine(rate), X, 0.5, wrt="rate")
    with pytest.raises(ValueError, match="'y', which is none of x"):
        mg.gradcheck(lambda x: x, X, wrt="y")


def test_complex_gradients():
    z = X + 1j * X[::-1]
    assert mg.gradcheck(lambda x, z: x * torch_sine()(z), T, torch.tensor(z))
    unconjugated = torch_op(lambda ctx, z: z.sin(), lambda ctx, g, z: g * z.cos())
    assert failure(lambda x, z: x * unconjugated(z), T, torch.tensor(z)).input == "z"
    assert mg.gradcheck(np.sin, z, vjp=lambda g, z: g * np.cos(z).conj())
    assert mg.gradcheck(lambda x, z: x * abs(z) * mg.sin(z), X, z)


@pytest.mark.large
def test_complex_gradients_in_jax():
    z = jax.numpy.asarray(X + 1j * X[::-1])
    assert mg.gradcheck(jax_sine(), z)
    failure(jax_sine(1j), z)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["to_sparse", *large("to_sparse_csr")])
def test_sparse_tensors(layout):
    a = getattr(torch.diag(T), layout)()
    assert mg.gradcheck(lambda a, x: a.to_dense() @ x, a, T).checked == ("a.values()", "x")
    assert failure(lambda a, x: torch_sine(2.0)(a.to_dense()) @ x, a, T).input == "a.values()"
    failure(lambda x: (x + 1, torch_sine(2.0)(x).to_sparse()), T)


def test_a_scipy_matrix():
    a = sparse.csr_array(np.triu(np.outer(X, X)))
    assert mg.gradcheck(lambda a, x: a @ x, a, X, vjp=lambda g, a, x: (np.outer(g, x), a.T @ g))
    assert failure(lambda a, x: a @ x, a, X, vjp=lambda g, a, x: (np.outer(x, g), a.T @ g)).input == "a.data"
    assert check(lambda a, x: x @ a.toarray(), a, X).verdict == "inconclusive"


def test_a_number_is_checked_if_the_vjp_has_a_gradient_for_it():
    assert failure(lambda a, x: a * x, 2.0, X, vjp=lambda g, a, x: (2 * g @ x, a * g)).input == "a"


def test_numpy_arrays_reach_the_rules_of_another_framework(monkeypatch):
    assert mg.gradcheck(jax_sine(), X)
    failure(jax_sine(2.0), X)
    identity = torch_op(lambda ctx, x: x, lambda ctx, g, x: -g)
    for fn in identity, TorchModel(), lambda x: torch.sin(x), lambda x: identity(torch.as_tensor(np.asarray(x))):
        with pytest.raises(TypeError, match=r"torch\.tensor\(x\)"):
            mg.gradcheck(fn, X)
    with pytest.raises(TypeError, match="if a is a constant"):
        mg.gradcheck(lambda x, a: x + identity(torch.from_numpy(a)), T, X)
    monkeypatch.setitem(sys.modules, "mygrad", library := ModuleType("mygrad"))
    exec("def primitive(x): return x * x", vars(library))
    with pytest.raises(TypeError, match="vjp="):
        mg.gradcheck(library.primitive, X)


def test_an_op_may_use_another_framework_inside():
    class Wrapped(Sine):
        def forward(self, x):
            return torch_sine()(torch.tensor(x)).numpy()

    assert mg.gradcheck(Wrapped(), X)


def test_a_target_needs_no_gradient():
    def loss(target_rule):
        return torch_op(lambda ctx, y, t: ((y - t) ** 2).sum(), lambda ctx, g, y, t: (2 * g * (y - t), target_rule(t)))

    y, without = (T + 1).requires_grad_(), loss(lambda t: None)
    assert "requires no gradient" in mg.gradcheck(without, y, T).skipped["inputs[1]"]
    assert mg.gradcheck(lambda y, w: torch.nn.functional.binary_cross_entropy(y / 3 + 0.2, T.abs() / 2, w), y, T)
    failure(without, y, T.clone().requires_grad_())
    failure(without, T + 1, T)
    failure(loss(lambda t: t), y, T)


def test_an_output_may_be_marked_as_not_differentiable():
    def forward(ctx, x):
        ctx.mark_non_differentiable(aside := x.cos())
        return x.sin(), aside

    report = mg.gradcheck(torch_op(forward, lambda ctx, g, _, x: g * x.cos()), T)
    assert "not differentiable" in report.skipped["output[1]"]
    failure(lambda x: (x.sin(), x.cos().detach()), T)
    assert mg.gradcheck(torch.linalg.qr, torch.outer(T, T) + torch.eye(3))
    failure(lambda x: (x + 1, torch.sort(torch_sine(2.0)(x))), T)


def test_a_graph_that_the_user_holds_is_spared():
    model = TorchModel()
    hidden = model(T)
    assert "hidden" in mg.gradcheck(lambda: model(T) * hidden).checked
    hidden.sum().backward()


def test_the_state_of_torch_is_left_as_it_was():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Dropout()).double()
    model.register_buffer("count", torch.zeros(()))
    x, own, rng = T[:, None], torch.Generator(), np.random.default_rng(0)
    pending = model(x).sum()
    pending.backward(retain_graph=True)

    def fn(x):
        model.count = model.count + 1
        return model(x) * model.count * torch.rand(1, generator=own) * rng.random() * np.random.rand() * random.random()

    def state():
        tensors = [*model.state_dict().values(), model[0].weight.grad, torch.get_rng_state(), own.get_state()]
        return [t.tolist() for t in tensors], rng.bit_generator.state, str(np.random.get_state()), random.getstate()

    before = state()
    assert mg.gradcheck(fn, x)
    assert state() == before and "apply" not in vars(torch.autograd.Function.__base__)
    pending.backward()


@pytest.mark.large
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_torch_checkpoint(reentrant):
    def through(model):
        return lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant)

    assert mg.gradcheck(through(TorchModel()), T, wrt=["x", "w"]).checked == ("x", "model.w")
    failure(through(TorchModel(2.0)), T)
