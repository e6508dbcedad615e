"""`grad`, `vjp`, `jvp`, `jacobian` and `hessian`: alone, nested, and with the tape and `jit`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peers import torch
from scipy import optimize

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

rng = np.random.default_rng(0)


def derivative_by_jvp(f):
    return lambda x: mg.jvp(f, (x,), (1.0,))[1]


DERIVATIVES = [mg.grad, mg.jacobian, derivative_by_jvp]


@pytest.mark.parametrize("outer", DERIVATIVES)
@pytest.mark.parametrize("inner", DERIVATIVES)
def test_nested_derivatives_keep_their_perturbations_apart(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y)(1.0))(1.0).item() == 1
    assert outer(lambda x: x * inner(lambda y: x + y)(x))(1.0).item() == 1
    assert outer(lambda x: x * inner(lambda y: x * y)(x))(3.0).item() == 6


def test_any_order():
    f = mg.sin
    for expected in np.cos(0.5), -np.sin(0.5), -np.cos(0.5), np.sin(0.5), np.cos(0.5):
        f = mg.grad(f)
        assert f(np.array(0.5)).item() == pytest.approx(expected, rel=1e-12)


def test_nested_arguments_give_nested_gradients():
    def f(scale, params, *, shift):
        return scale * (params["w"] @ params["v"][0]) + shift + 0 * params["count"]

    params = {"w": np.array([1.0, 2.0]), "v": [mg.tensor([3.0, 4.0])], "unused": 1.0, "count": 2}
    value, (for_scale, for_params) = mg.value_and_grad(f, (0, -1))(2.0, params, shift=1)
    assert (value.item(), for_scale.item()) == (23, 11)
    assert (for_params["w"].tolist(), for_params["w"].dtype) == ([6, 8], np.float64)
    assert (for_params["v"][0].tolist(), for_params["unused"].item(), for_params["count"]) == ([2, 4], 0, None)


def test_aux_is_passed_through():
    def f(x):
        return (x * x).sum(), {"twice": 2 * x, "note": "text"}

    x = mg.tensor([1.0, 2.0])
    for aux in (
        mg.grad(f, has_aux=True)(x)[1],
        mg.value_and_grad(f, has_aux=True)(x)[0][1],
        mg.vjp(f, x, has_aux=True)[2],
        mg.jvp(f, (x,), (x,), has_aux=True)[2],
        mg.hessian(f, has_aux=True)(x)[1],
    ):
        assert (aux["twice"].numpy().tolist(), aux["note"], aux["twice"].requires_grad) == ([2, 4], "text", False)


def test_results_have_no_history_unless_something_outside_has():
    x = mg.tensor([1.0, 2.0])
    results = [*mg.value_and_grad(mg.prod)(x), *mg.jvp(mg.exp, (x,), (x,)), mg.hessian(mg.prod)(x)]
    assert not any(y.requires_grad for y in results)


def test_backward_flows_through_transforms_which_leave_grad_alone():
    w, x = mg.tensor(3.0, requires_grad=True), mg.tensor([1.0, 2.0], requires_grad=True)
    slope = mg.grad(lambda x: (w * x**3).sum())(x)
    assert w.grad is None and x.grad is None
    slope.sum().backward()
    assert (w.grad.item(), x.grad.tolist()) == (15, [18, 36])


def test_a_tangent_with_history_is_differentiable():
    t = mg.tensor([1.0, 1.0], requires_grad=True)
    mg.jvp(mg.square, (mg.tensor([2.0, 3.0]),), (t,))[1].sum().backward()
    assert t.grad.tolist() == [4, 6]


def test_detach_stops_every_level():
    assert mg.grad(mg.grad(lambda x: x * x.detach() * x))(2.0).item() == 4
    assert mg.jvp(lambda x: x * x.detach(), (2.0,), (1.0,))[1].item() == 2
    assert mg.vmap(mg.grad(lambda x: x * x.detach()))(mg.tensor([2.0, 3.0])).tolist() == [2, 3]


def test_transforms_work_under_no_grad():
    x = mg.tensor(2.0, requires_grad=True)
    with mg.no_grad():
        results = [mg.grad(mg.grad(lambda x: x**3))(x), mg.jvp(lambda x: x**3, (x,), (1.0,))[1]]
    assert [(y.item(), y.requires_grad) for y in results] == [(12, False), (12, False)]


def test_the_function_may_write_to_its_argument():
    def f(x):
        x[0] = 5
        return (x * x).sum()

    x = mg.tensor([1.0, 2.0])
    assert (mg.grad(f)(x).tolist(), x.tolist()) == ([0, 4], [1, 2])


def test_a_pullback_can_be_called_again():
    _, pullback = mg.vjp(lambda x, y: (x * y, x), 2.0, 3.0)
    assert [[g.item() for g in pullback(seed)] for seed in ((1.0, 0.0), [2.0, 1.0])] == [[3, 2], [7, 4]]


def test_jacobian_and_hessian_agree_with_pytorch():
    w, x = rng.normal(size=(4, 3)), rng.normal(size=(2, 3))

    def f(lib, w, x):
        return lib.cumsum(lib.tanh(x @ w.T), 1)[:, [0, 3, 3]]

    ours = mg.jacobian(lambda w, x: f(mg, w, x), (0, 1))(w, x)
    theirs = torch.autograd.functional.jacobian(lambda w, x: f(torch, w, x), (torch.tensor(w), torch.tensor(x)))
    for a, b in zip(ours, theirs, strict=True):
        assert_allclose(a.numpy(), b.numpy(), atol=1e-12, strict=True)
    ours = mg.hessian(lambda w, x: f(mg, w, x).prod(), (0, 1))(w, x)
    theirs = torch.autograd.functional.hessian(lambda w, x: f(torch, w, x).prod(), (torch.tensor(w), torch.tensor(x)))
    for a, b in zip(sum(ours, ()), sum(theirs, ()), strict=True):
        assert_allclose(a.numpy(), b.numpy(), atol=1e-12, strict=True)


def test_jacobian_nests_results_outside_arguments():
    found = mg.jacobian(lambda p: {"sum": p[0] + p[1], "where": p[0].argmax()})([mg.ones(2), mg.ones(())])
    assert (found["sum"][0].tolist(), found["sum"][1].tolist(), found["where"]) == ([[1, 0], [0, 1]], [1, 1], None)


def test_jacobian_of_nothing_and_of_a_constant():
    assert mg.jacobian(mg.exp)(mg.zeros(0)).shape == (0, 0)
    assert mg.jacobian(lambda x: mg.ones(2))(mg.ones(3)).tolist() == [[0] * 3] * 2


def test_an_unused_branch_adds_nothing_in_any_mode():
    def f(x):
        return mg.where(x > 0, mg.sqrt(x), 3 * x)

    x = mg.tensor([-9.0, 4.0])
    assert mg.jvp(f, (x,), (mg.ones(2),))[1].tolist() == [3, 0.25]
    assert mg.jvp(mg.sqrt, (0.0,), (1.0,))[1].item() == np.inf
    assert mg.jacobian(f)(x).tolist() == [[3, 0], [0, 0.25]]
    assert mg.hessian(lambda x: f(x).sum())(x).tolist() == [[0, 0], [0, -1 / 32]]


def test_the_hessian_of_rosenbrocks_function():
    def rosenbrock(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    x = rng.normal(size=5)
    assert_allclose(mg.hessian(rosenbrock)(x), optimize.rosen_hess(x), atol=1e-9)


@pytest.mark.parametrize(
    "transformed",
    [
        mg.grad,
        mg.hessian,
        lambda f: lambda x: mg.jvp(f, (x,), (x,))[1],
        lambda f: lambda x: mg.vmap(mg.grad(f))(mg.stack([x, 2 * x])),
    ],
)
def test_transforms_compose_with_jit_both_ways(transformed):
    model = nn.Linear(3, 2, dtype="float64")

    def f(x):
        return F.cross_entropy(model(mg.tanh(x))[None], [1])

    variants = mg.jit(transformed(f), strict=True), transformed(mg.jit(f, strict=True))
    for _ in range(3):
        x = mg.tensor(rng.normal(size=3))
        for variant in variants:
            actual, expected = variant(x), transformed(f)(x)
            assert_allclose(actual.numpy(), expected.numpy(), atol=1e-12)
            assert_allclose(*[mg.gradients(y.sum(), model.weight)[0].numpy() for y in (actual, expected)], atol=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.grad(mg.exp)(mg.ones(2)), TypeError, r"one float.*shape \(2,\).*jacobian"),
        (lambda: mg.grad(mg.exp)(3), TypeError, "3.0 rather than 3"),
        (lambda: mg.grad(mg.exp, 1)(3.0), TypeError, "argnums"),
        (lambda: mg.grad(mg.add, (0, -2))(3.0, 1.0), ValueError, "repeated"),
        (lambda: mg.grad(mg.exp, has_aux=True)(3.0), TypeError, "pair"),
        (lambda: mg.grad(lambda x: x * float(x))(3.0), TypeError, r"\.item\(\)"),
        (lambda: mg.vjp(mg.exp, mg.ones(2))[1](mg.ones(3)), ValueError, r"cotangents has shape \(3,\).*\(2,\)"),
        (lambda: mg.jvp(mg.exp, (mg.ones(2),), (mg.ones(3),)), ValueError, r"jvp.* tangents has shape \(3,\)"),
        (lambda: mg.jvp(mg.add, (1.0, 2.0), (1.0,)), ValueError, "nested"),
        (lambda: mg.jvp(mg.exp, mg.ones(2), mg.ones(2)), TypeError, "tuples"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert mg.is_grad_enabled()


def test_functional_call_is_differentiable_and_leaves_the_module_alone():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)), mg.tensor(rng.normal(size=(5, 3)), "float32")
    model[2].weight = model[0].weight
    before, params = model.state_dict(), {name: 2 * p.detach() for name, p in model.named_parameters()}
    found = mg.grad(lambda params: mg.functional_call(model, params, x).sum())(params)
    with pytest.raises(ValueError, match="linear"):
        mg.functional_call(model, params, (x.T,))
    assert all((p == before[name]).all() and p.is_leaf and p.grad is None for name, p in model.named_parameters())
    with mg.no_grad():
        for p in model.parameters():
            p *= 2
    model(x).sum().backward()
    for name, p in model.named_parameters():
        assert_allclose(found[name].numpy(), p.grad.numpy(), rtol=1e-6)


def test_functional_call_writes_to_the_replaced_buffer_also_under_jit():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", mg.zeros(()))

        def forward(self):
            self.calls += 1
            return self.calls

    module, calls = Counter(), mg.tensor(10.0)
    call = mg.jit(lambda: mg.functional_call(module, {"calls": calls}), strict=True)
    assert [call().item() for _ in range(3)] == [11, 12, 13]
    assert (module.calls.item(), calls.item()) == (0, 13)


def test_functional_call_refuses_what_does_not_fit():
    with pytest.raises(KeyError, match="weigth"):
        mg.functional_call(nn.Linear(2, 2), {"weigth": mg.ones((2, 2))})
    with pytest.raises(ValueError, match=r"'bias' has shape \(2,\), not \(3,\)"):
        mg.functional_call(nn.Linear(2, 2), {"bias": mg.ones(3)})


def test_tangents_and_cotangents_are_matched_by_key():
    assert mg.jvp(lambda d: d["a"] * d["b"], ({"a": 3.0, "b": 2.0},), ({"b": 1.0, "a": 0.0},))[1].item() == 3
    _, pullback = mg.vjp(lambda x: {"once": x, "twice": 2 * x}, 1.0)
    assert pullback({"twice": 1.0, "once": 0.0})[0].item() == 2
    with pytest.raises(ValueError, match="not nested like"):
        pullback({"twice": 1.0, "thrice": 0.0})


def test_what_has_no_gradient_is_refused_by_name():
    with pytest.raises(TypeError, match="one float, not complex64"):
        mg.grad(lambda pair: pair[0] + pair[1])((1.0, 1j))
    with pytest.raises(TypeError, match="functional_call"):
        mg.grad(lambda model: model.weight.sum())(mg.nn.Linear(1, 1))


def test_argnums_may_be_a_numpy_integer():
    assert mg.grad(mg.multiply, np.int64(1))(2.0, 3.0).item() == 2
    assert mg.jacobian(mg.multiply, np.int64(0))(2.0, 3.0).item() == 3


@pytest.mark.parametrize("jit", [lambda f: f, mg.jit])
@pytest.mark.parametrize("inner", [mg.grad, mg.jacobian, lambda f: lambda y: mg.jvp(f, (y,), (1.0,))[1]])
def test_a_nested_transform_leaves_no_history(inner, jit):
    slope = jit(mg.grad(lambda s: inner(lambda y: s * y * y)(1.0) ** 2))(mg.tensor(2.0))
    assert (slope.item(), slope.requires_grad) == (16, False)
    w = mg.tensor(1.0, requires_grad=True)
    slope = jit(mg.grad(lambda s: inner(lambda y: s * w * y * y)(1.0) ** 2))(mg.tensor(2.0))
    assert mg.gradients(slope, w)[0].item() == 32
