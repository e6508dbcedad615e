"""Backward meets the situations of real training, and a failure names the situation and the op."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from testing.rules import Sine, failure, jax, jax_sine, torch, torch_op, torch_sine

import minigrad as mg
from benchmarks.checkers import bug_with_minigrad
from benchmarks.reported_bugs import BUGS
from minigrad.testing import watch_gradients

X = np.random.default_rng(0).normal(size=(2, 3))
T = torch.tensor(X)


def raw(x):
    """What a kernel reads that takes its argument for contiguous."""
    return torch.tensor(np.resize(torch.tensor([], dtype=x.dtype).set_(x.untyped_storage()).numpy(), x.shape))


def sine(backward, jvp=None):
    return torch_op(lambda ctx, x: x.sin(), backward, jvp)


def test_inputs_keep_their_strides():
    careless = sine(lambda ctx, g, x: g * raw(x).cos())
    assert "strided input" in failure(careless, T.T).message
    assert mg.gradcheck(lambda x: x.T.view(-1), T.T)
    failure(careless, T[:, :1].expand(2, 3))
    assert mg.gradcheck(torch_sine(), T[:1].expand(2, 3))

    class Careless(Sine):
        def backward(self, grad, out, x):
            return grad * np.cos(x).ravel("K").reshape(x.shape)

    assert "strided input" in failure(Careless(), mg.tensor(X).T).message
    failure(np.sin, X.T, vjp=lambda g, x: Careless().backward(g, None, x))


def doubling_once_more(ctx, g, x):
    ctx.calls = getattr(ctx, "calls", 0) + 1
    return ctx.calls * g * x.cos()


def shared_workspace():
    kept = {}
    return torch_op(lambda ctx, x: kept.update(x=x.detach()) or x.sin(), lambda ctx, g, x: g * kept["x"].cos())


def two_outputs(ctx, x):
    ctx.set_materialize_grads(False)
    return x.sin(), x.cos()


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (sine(lambda ctx, g, x: raw(g) * x.cos()), "strided `grad`"),
        (sine(lambda ctx, g, x: (g.view(-1) * x.cos().view(-1)).view(x.shape)), "strided `grad`"),
        (sine(lambda ctx, g, x: (g if all(g.stride()) else g / g.numel()) * x.cos()), "broadcast `grad`"),
        (sine(lambda ctx, g, x: g * g / g * x.cos()), "`grad` with zeros"),
        (
            torch_op(two_outputs, lambda ctx, a, b, x: None if a is None or b is None else a * x.cos() - b * x.sin()),
            "output[0] alone",
        ),
        (sine(doubling_once_more), "a second backward pass"),
        (sine(lambda ctx, g, x: g * (x.sin() if torch.is_grad_enabled() else x.cos())), "create_graph"),
        (shared_workspace(), "another call"),
        (sine(lambda ctx, g, x: g * x.cos(), lambda t, x: t * x.sin()), "forward mode"),
        (torch_op(lambda ctx, x: x.data.mul_(2) + 0, lambda ctx, g, x: 2 * g), "overwrites an input"),
        (lambda x: x.data.mul_(2).sum() * 0 + x, "overwrites an input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_names_its_situation(fn, words):
    x = T.clone()
    assert words in failure(fn, x).message
    assert torch.equal(x, T)


def test_only_some_inputs_need_a_gradient():
    def backward(ctx, g, a, b):
        return g * b, g * a if ctx.needs_input_grad[0] else None

    report = failure(lambda a, b: torch_op(lambda ctx, a, b: a * b, backward)(a, b), T, T + 1)
    assert "only b needing a gradient" in report.message and report.input == "b"


def test_a_tracked_write_is_right():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, tells):
            if tells:
                ctx.mark_dirty(x)
            return x.mul_(2) if tells else x.mul_(2) + 0

        @staticmethod
        def backward(ctx, g):
            return 2 * g, None

    assert mg.gradcheck(Double.apply, T, True)
    assert mg.gradcheck(torch.relu_, T.T)
    assert failure(lambda x: Double.apply(x + 1, False), T).op == "Double"


def test_a_numpy_forward_that_writes_fails():
    class Careless(Sine):
        def forward(self, x):
            return np.sin(x, out=x)

    assert failure(Careless(), X).op == "Careless"
    assert "forward writes" in failure(lambda x: np.add(x, x, out=x), X, vjp=lambda g, x: 2 * g).message


def test_a_rule_may_refuse_a_second_pass_and_forward_mode():
    def backward(ctx, g, x):
        vars(ctx).pop("once")
        return g * x.cos()

    report = mg.gradcheck(torch_op(lambda ctx, x: vars(ctx).update(once=1) or x.sin(), backward), T)
    assert list(report.skipped) == ["a second backward pass", "forward mode"]
    assert not mg.gradcheck(sine(lambda ctx, g, x: g * x.cos(), lambda t, x: t * x.cos()), T).skipped


def test_the_two_modes_may_choose_different_subgradients():
    relu = torch_op(lambda ctx, x: x.relu(), lambda ctx, g, x: g * (x > 0), lambda t, x: t * (x >= 0))
    assert mg.gradcheck(relu, T.relu() - T.relu().flip(0))


def test_a_jax_forward_rule_must_give_the_value_of_its_function():
    assert "another value" in failure(jax_sine(value=1.01), jax.numpy.asarray(X)).message


# Blame


def test_the_guilty_function_in_a_torch_model():
    layer, right, wrong = torch.nn.Linear(3, 3).double(), torch_sine(name="Right"), torch_sine(1.1, "Wrong")
    report = failure(lambda x: right(wrong(layer(right(x)))), T)
    assert report.op == "Wrong" and f"Wrong.backward, called at {__file__}" in report.message


@pytest.mark.large
def test_the_guilty_rule_in_a_jax_model():
    wrong = jax_sine(1.1)
    report = failure(jax.jit(lambda x: jax.vmap(wrong)(jax.nn.relu(x) + 1)), jax.numpy.asarray(X))
    assert report.op == "sine" and f"called at {__file__}" in report.message


# watch_gradients

TRAINING = """
import {module} as lib
from testing.rules import Sine, torch_sine

model, sine = lib.nn.Linear(3, 2), {op}
optimizer = lib.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    optimizer.zero_grad()
    sine(model(lib.ones((4, 3)))).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("module", "op"), [("minigrad", "Sine({})"), ("torch", "torch_sine({})")])
def test_watching_a_training_script(module, op, tmp_path):
    def train(factor):
        (script := tmp_path / "train.py").write_text(TRAINING.format(module=module, op=op.format(factor)))
        mg.random.seed(0), torch.manual_seed(0)
        return runpy.run_path(str(script))["model"].weight.tolist()

    with watch_gradients() as report:
        watched = train(1.0)
    assert report and report.checked == ("Sine",) and watched == train(1.0)
    with watch_gradients() as report:
        train(1.05)
    assert (report.verdict, report.op) == ("fail", "Sine") and "train.py:9" in report.message


def test_watching_finds_a_mistake_that_one_step_reaches():
    class Clipped(Sine):
        def backward(self, grad, out, x):
            return grad * np.cos(x.clip(-5, 5))

    step = mg.jit(lambda x: Clipped()(x).sum().backward())
    with watch_gradients() as report:
        for scale in (1, 1, 7, 1, 1):
            step(mg.tensor(scale * np.ones(2), requires_grad=True))
    assert report.verdict == "fail"


def test_watching_spares_an_output_that_gets_no_gradient():
    class WithSlope(mg.Op):
        def forward(self, x):
            return np.sin(x), np.cos(x)

        def backward(self, grad, out, x):
            return grad[0] * out[1]

    for used, verdict in (0, "pass"), (1, "fail"):
        with watch_gradients() as report:
            WithSlope()(mg.tensor(X, requires_grad=True))[used].sum().backward()
        assert report.verdict == verdict, report


def test_watching_nothing_is_no_pass():
    with watch_gradients() as report:
        Sine(2.0)(mg.tensor(X))
    assert report.verdict == "inconclusive" and list(report.skipped) == ["Sine"]


@pytest.mark.large
def test_watching_a_script_that_imports_torch():
    code = "import minigrad as mg\nwith mg.testing.watch_gradients() as report: exec({!r})\nassert report.op == 'Sine'"
    code = f"import sys; sys.path[:0] = {sys.path!r}\n" + code.format(
        TRAINING.format(module="torch", op="torch_sine(2)")
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_watching_under_the_transforms_of_torch():
    class Wrong(torch.autograd.Function):
        generate_vmap_rule = True
        forward, setup_context, backward = map(staticmethod, [lambda x: 2 * x, lambda *_: None, lambda ctx, g: g])

    with watch_gradients() as report:
        torch.vmap(torch.func.grad(lambda x: Wrong.apply(x).sum()))(T)
    assert report.op == "Wrong"


def test_memory_that_is_not_initialized():
    def backward(empty_like, g, x):
        gradient = empty_like(x)
        gradient[:1] = g
        return gradient

    assert "`empty`" in failure(lambda x: x[:1], X, vjp=lambda g, x: backward(np.empty_like, g, x)).message
    failure(torch_op(lambda ctx, x: x[:1] + 0, lambda ctx, g, x: backward(torch.empty_like, g, x)), T)
    assert not torch.are_deterministic_algorithms_enabled() and np.empty is np._core.multiarray.empty


@pytest.mark.large
@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_a_reported_bug_fails_and_its_twin_passes(bug):
    torch.manual_seed(0)
    assert [bug_with_minigrad(bug, wrong) for wrong in (True, False)] == ["fail", "pass"]
