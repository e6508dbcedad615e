"""Custom ops with no `inline` flag: compiled, batched and exported if they only compute, and else called back."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import minigrad as mg
from minigrad.ops.base.call import Call
from minigrad.transforms.freezing import verdict_on
from minigrad.transforms.staging import stage

X = np.array([[-1.0, 0.5, 2.0], [0.3, -0.2, 1.0]])
CONFIG = SimpleNamespace(gain=1.0)


class Snake(mg.Op):
    frequency: float = 1.0

    def forward(self, x):
        return CONFIG.gain * (x + np.sin(self.frequency * x) ** 2)

    def backward(self, grad, out, x):
        return CONFIG.gain * grad * (1 + self.frequency * np.sin(2 * self.frequency * x))


def custom(forward=lambda x: 2 * x, backward=lambda grad, x: 2 * grad, **members):
    methods = {"forward": lambda self, x: forward(x), "backward": lambda self, grad, out, x: backward(grad, x)}
    return type("Mine", (mg.Op,), methods | members)()


def jitted(way, function):
    calls = []
    return mg.jit(function if way == "whole" else lambda *args: calls.append(1) or function(*args), strict=True)


def outcome(op):
    return mg.value_and_grad(lambda x: (op(x * 2) + 1).sum())


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-12, strict=True)


WAYS = pytest.mark.parametrize("way", ["whole", "deferred"])


@WAYS
@pytest.mark.parametrize("mapper", [lambda op: op, mg.vmap])
def test_a_plain_op_fuses_with_its_neighbours(way, mapper):
    function = outcome(lambda x: mapper(Snake(2.0))(x))
    compiled = jitted(way, function)
    for scale in range(3):
        assert_same(compiled(mg.tensor(X * scale)), function(mg.tensor(X * scale)))
    text = compiled.explain()
    assert f"{way} call" in text and "NumPy" not in text and "multiply sin" in text and "compiled 1 times" in text


@WAYS
def test_inline_false_is_called_back(way):
    compiled = jitted(way, outcome(custom(inline=False)))
    compiled(mg.tensor(X))
    assert "Mine" in compiled.explain()


@WAYS
def test_inline_true_is_compiled_whatever_else_it_does(way):
    calls = []
    compiled = jitted(way, outcome(custom(lambda x: calls.append(1) or 2 * x, inline=True)))
    assert [compiled(mg.ones(1))[0].item() for _ in range(3)] == [5] * 3 and len(calls) == 3
    assert "Mine" not in compiled.explain()


@pytest.mark.parametrize("way", ["whole", "deferred", "vmap", "graph"])
def test_a_change_of_a_setting_or_a_global_takes_effect(way, monkeypatch):
    op, x = Snake(), mg.tensor(X)
    jitted("deferred", op)(x)  # what is remembered of this must not hide the op's reads from another function's guards
    graph = mg.jit(mg.Graph.trace(op, x))
    function = {"vmap": mg.vmap(op), "graph": lambda x: graph(x)["output"]}.get(way) or jitted(way, op)
    for op.frequency, gain in (1.0, 1.0), (1.0, 3.0), (2.0, 3.0), (1.0, 1.0):
        monkeypatch.setattr(CONFIG, "gain", gain)
        assert_allclose(np.asarray(function(x)), gain * (X + np.sin(op.frequency * X) ** 2))


def test_a_tensor_that_it_reads_may_change():
    scale = mg.tensor(1.0)
    compiled = jitted("whole", outcome(custom(lambda x: x * scale, lambda grad, x: grad * scale)))
    for scale[...] in 1, 3:
        assert compiled(mg.ones(1))[1].item() == 2 * scale.item()
    assert "Mine" not in compiled.explain()
    scale.requires_grad = True
    with pytest.raises(TypeError, match="Mine uses a tensor that requires a gradient"):
        compiled(mg.ones(1))


def test_a_setting_that_keeps_changing_is_right():
    compiled = mg.jit(lambda x, frequency: Snake(frequency)(x) * 2)
    for frequency in np.linspace(1, 2, 14).tolist():
        assert_allclose(compiled(mg.tensor(X), frequency).numpy(), 2 * (X + np.sin(frequency * X) ** 2))


@WAYS
def test_timestamps_keep_their_digits(way):
    times = mg.tensor(1_700_000_000 + np.arange(6).reshape(2, 3))
    for inline in None, True:
        assert jitted(way, mg.vmap(custom(lambda t: t - t.mean(), inline=inline)))(times).tolist() == [[-1, 0, 1]] * 2


@WAYS
def test_constant_results_and_gradients(way):
    compiled = jitted(way, mg.value_and_grad(custom(lambda x: 1.5, lambda grad, x: np.ones(x.shape))))
    assert [part.tolist() for part in compiled(mg.zeros(2))] == [1.5, [1, 1]]


@pytest.mark.parametrize("x", [X, X * 1j], ids=["real", "complex"])
def test_only_a_real_array_is_its_own_conjugate(x):
    def forward(x):
        y = x.copy()
        z = y.conj()
        z[0] = 0
        return y + 2 * z.conjugate()

    assert np.array_equal(jitted("whole", custom(forward))(mg.tensor(x)), forward(x))


def test_a_float_argument_as_a_setting_stays_weakly_typed():
    compiled = mg.jit(lambda x, frequency: Snake(frequency)(x))
    for frequency in 1.5, 2.5:
        assert_allclose(
            compiled(mg.ones(1), frequency).numpy(), np.float32([1 + np.sin(frequency) ** 2]), 1e-6, strict=True
        )
        assert "Snake" not in compiled.explain() and (frequency > 2 or "whole" in compiled.explain())


def test_check_op_says_why_an_op_is_called_back():
    def quiet(x, how):
        with np.errstate(divide=how):
            return np.log(x)

    def long(x):
        for _ in range(501):
            x = -x
        return x

    def reason(forward):
        return mg.testing.check_op(custom(forward), np.array([1, 2])).called_back.get("Mine")

    assert reason(lambda x: quiet(x, "ignore")) is None
    assert "set to raise" in reason(lambda x: quiet(x, "raise"))
    assert "the ufunc j0 takes no tensors" in reason(special.j0)
    assert "over 500 ops" in verdict_on(custom(long), [X]).obstacle


def test_a_graph_of_a_gradient_knows_how_a_further_output_varies():
    op = custom(lambda x: (np.exp(x), np.exp(x)))
    type(op).backward = lambda self, grad, out, x: grad[0] * out[1]
    executor = mg.Graph.trace(mg.grad(lambda x: op(x)[0].sum()), X, input_names=["x"]).bind()
    executor.forward(X)
    assert_allclose(executor.backward(np.ones_like(X))["x"], np.exp(X))


def test_vmap_and_jacobian_do_not_loop(monkeypatch):
    runs, run = [], mg.Op._run
    monkeypatch.setattr(mg.Op, "_run", lambda op, *inputs: runs.append(op) or run(op, *inputs))
    x = mg.linspace(0, 1, 20, dtype="float64")
    assert_allclose(mg.vmap(mg.grad(Snake()))(x).numpy(), 1 + np.sin(2 * x.numpy()))
    assert_allclose(mg.jacobian(Snake())(x).numpy(), np.diag(1 + np.sin(2 * x.numpy())))
    assert len(runs) == 2


def count(own, x):
    own.calls += 1
    return x * own.calls


def draw(own, x):
    return x * np.random.normal()


EFFECTS = {
    "counts": count,
    "logs": lambda own, x: own.log.append(x.shape) or x,
    "prints": lambda own, x: print("called") or x,
    "draws": draw,
    "draws from mg.random": lambda own, x: x * mg.random.normal(),
    "writes a tensor": lambda own, x: x * own.total.__iadd__(1),
    "logs, then calls SciPy": lambda own, x: own.log.append(1) or special.expit(x),
    "branches": lambda own, x: x if x.sum() > 0 else -x,
}


@pytest.mark.parametrize("method", ["forward", "backward"])
@pytest.mark.parametrize("name", EFFECTS)
def test_any_other_op_is_called_back_once_a_call(name, method, capsys):
    def observed(wrap):
        own = SimpleNamespace(calls=0, log=[], total=mg.zeros((), "float64"))
        np.random.seed(0), mg.random.seed(0)
        function = wrap(outcome(custom(**{method: lambda x, *_: EFFECTS[name](own, x)})))
        results = [part.numpy().round(10).tolist() for sign in (1, -1, 1) for part in function(mg.tensor(sign * X))]
        return results, own.calls, own.log, own.total.item(), capsys.readouterr().out

    assert observed(mg.jit(strict=True)) == observed(lambda f: f)


def test_under_vmap_it_is_called_once_an_example():
    log = []
    op = custom(lambda x: log.append(x.tolist()) or 2 * x)
    assert mg.vmap(op)(X).tolist() == (2 * X).tolist() and log == X.tolist()


@pytest.mark.parametrize("jit", [lambda f: f, mg.jit])
def test_a_batching_rule_takes_the_place_of_the_loop(jit):
    seen = []
    op = custom(
        lambda x: seen.append(x.shape) or special.j0(x),
        lambda grad, x: -grad * special.j1(x),
        batch=lambda self, inputs, mapped: self(*inputs),
    )
    assert_allclose(jit(mg.vmap(mg.vmap(mg.grad(op))))(mg.tensor(X)).numpy(), -special.j1(X))
    assert seen == [X.shape]
    with pytest.raises(ValueError, match=r"Mine.batch must give tensors with 2 examples on axis 0, not shape \(3,\)"):
        mg.vmap(custom(batch=lambda self, inputs, mapped: inputs[0][0]))(X)


def residual(y, x):
    return y**3 + y - x


def newton_step(y, x):
    return y - residual(y, x) / mg.grad(lambda y: residual(y, x).sum())(y)


def by_a_loop(x, step=newton_step):
    y = np.zeros_like(x)
    for _ in range(7):
        y = step(y, x)
    return y


def until_it_is_solved(x):
    y = np.zeros_like(x)
    while abs(residual(y, x)).max() > 1e-14:
        y = newton_step(y, x)
    return y


def by_a_scan(x):
    return mg.scan(lambda y, _: (newton_step(y, x), None), np.zeros_like(x), length=7)[0]


JITTED_STEP = mg.jit(newton_step)
SOLVERS = {"grad": by_a_loop, "jit": lambda x: by_a_loop(x, JITTED_STEP), "scan": by_a_scan}
SOLVERS["called back"] = until_it_is_solved


class Root(mg.Op):
    """The `y` with `y**3 + y = x`, differentiated implicitly."""

    solver: str

    def forward(self, x):
        return SOLVERS[self.solver](x)

    def backward(self, grad, out, x):
        slope = mg.grad(lambda y: residual(y, x).sum())(out)
        return mg.vjp(lambda x: residual(out, x), x)[1](-grad / slope)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.sampled(3)
def test_implicit_differentiation_under_every_transform(solver):
    op = Root(solver)
    assert mg.testing.check_op(op, X[0]).skipped.keys() == {"values"}
    y = op(mg.tensor(X[0])).numpy()
    assert_allclose(y**3 + y, X[0])
    curvature = mg.jit(mg.vmap(mg.grad(mg.grad(op))))
    assert_allclose(curvature(mg.tensor(X[0])).numpy(), -6 * y / (3 * y**2 + 1) ** 3)
    assert ("Root" in curvature.explain()) == (solver == "called back")
    assert_allclose(mg.grad(lambda x: mg.checkpoint(op, x).sum())(X[0]).numpy(), 1 / (3 * y**2 + 1))


def looped(op):
    return lambda x: mg.scan(lambda y, _: (op(y) / 2, None), x, length=40)[0].sum()


def test_in_a_loop_its_backward_still_defines_every_derivative():
    op = custom(lambda x: (2 * np.sin(x), np.cos(x)))
    type(op).backward = lambda self, grad, out, x: 2.02 * grad[0] * out[1]
    slope = mg.grad(looped(lambda y: op(y)[0]))
    function = mg.vmap(lambda x: (slope(x), mg.grad(lambda x: slope(x).sum())(x)))
    compiled = mg.jit(function)
    assert_same(compiled(mg.tensor(X)), function(mg.tensor(X)))
    assert "whole call" in compiled.explain() and "Mine" not in compiled.explain()


def test_a_loop_with_a_plain_op_has_dynamic_sizes():
    slope, x = mg.grad(looped(Snake(0.5))), np.tile(X, (2, 1))
    graph = mg.Graph.trace(slope, X, input_names=["x"], dynamic_axes={"x": [0]})
    assert_allclose(graph.run(x)["output"], slope(x).numpy())


def test_a_method_may_branch_with_cond():
    op = custom(lambda x: mg.cond(x.sum() > 0, lambda: x * 2, lambda: -x))
    compiled = jitted("whole", lambda x: op(x))
    assert [compiled(mg.tensor(x)).item() for x in (1.0, -1.0)] == [2, 1] and "Mine" not in compiled.explain()


def test_a_graph_within_a_graph_is_saved_with_the_ops_rule():
    call = Call(stage(Snake(2.0), [X]).graph)
    mg.Graph.trace(call, X, input_names=["x"]).save(file := io.BytesIO())
    executor = mg.Graph.load(io.BytesIO(file.getvalue()), ops=[Snake]).bind()
    executor.forward(X)
    assert_allclose(executor.backward(np.ones_like(X))["x"], 1 + 2 * np.sin(4 * X))


@WAYS
def test_in_a_loop_a_change_of_a_global_takes_effect(way, monkeypatch):
    function = mg.value_and_grad(looped(Snake(0.5)))
    compiled = jitted(way, function)
    for gain in 2.0, 1.9:
        monkeypatch.setattr(CONFIG, "gain", gain)
        for found, expected in zip(compiled(mg.tensor(X)), function(mg.tensor(X))):
            assert_allclose(found.numpy(), expected.numpy(), rtol=1e-9)


def test_in_a_loop_an_op_with_a_side_effect_runs_once_a_step():
    log = []
    function = looped(custom(lambda x: log.append(x.tolist()) or 2 * x))
    assert mg.jit(function)(mg.tensor(X)).item() == pytest.approx(X.sum()) and log == [X.tolist()] * 40


@pytest.mark.parametrize("dynamic", [[], [0]])
def test_a_plain_op_is_saved_compiled_and_exported(dynamic):
    runtime, function = pytest.importorskip("onnxruntime"), outcome(lambda x: Snake(2.0)(mg.vmap(Snake())(x)))
    mg.Graph.trace(function, X, input_names=["x"], dynamic_axes={"x": dynamic}).save(file := io.BytesIO())
    graph, x = mg.Graph.load(io.BytesIO(file.getvalue()), ops=[Snake]), np.tile(X, (1 + len(dynamic), 1))
    graph.to_onnx(model := io.BytesIO())
    compiled = mg.jit(graph)
    for results in compiled(x).values(), runtime.InferenceSession(model.getvalue()).run(None, {"x": x}):
        for found, expected in zip(results, function(mg.tensor(x)), strict=True):
            assert_allclose(found, expected.numpy(), rtol=1e-6)
    assert "NumPy" not in compiled.explain()


def test_an_op_with_a_side_effect_is_not_exported():
    log = []
    graph = mg.Graph.trace(custom(lambda x: log.append(1) or x), X)
    with pytest.raises(NotImplementedError, match=r"the forward of Mine cannot be traced \(it changes log"):
        graph.to_onnx(io.BytesIO())
    assert len(log) == 1
