"""`autocast` and `GradScaler`."""

import asyncio
import threading

import numpy as np
import pytest
from jit_checks import compilations, way
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch
from stand_in import StandIn

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

both_types = pytest.mark.parametrize("low", [mg.float16, mg.bfloat16], ids=str)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def product_type():
    return (mg.ones((1, 1)) @ mg.ones((1, 1))).dtype


PRODUCTS = {
    "@": lambda x: x @ x,
    "array @": lambda x: np.ones((4, 4), np.float32) @ x,
    "list @": lambda x: [1.0, 2.0, 3.0, 4.0] @ x,
    "dot": lambda x: x.dot(x),
    "np.tensordot": lambda x: np.tensordot(x, x),
    "einsum": lambda x: mg.einsum("ij,kj", x, x),
    "linear": lambda x: F.linear(x, weight=x, bias=x[0]),
    "Linear": lambda x: nn.Linear(4, 2)(x),
    "Conv1d": lambda x: nn.Conv1d(4, 2, 3)(x),
    "Conv2d": lambda x: nn.Conv2d(1, 2, 3)(x[None]),
    "ConvTranspose2d": lambda x: nn.ConvTranspose2d(1, 2, 3)(x[None]),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "MultiheadAttention": lambda x: nn.MultiheadAttention(4, 2)(x, x, x)[1],
    "LSTM": lambda x: nn.LSTM(4, 3)(x)[1][1],
    "GRUCell": lambda x: nn.GRUCell(4, 3)(x),
    "vmap": lambda x: mg.vmap(lambda row: F.linear(row, x, x[0]))(x),
}
SUMS = {
    "sum": lambda x: x.sum(),
    "np.cumsum": lambda x: np.cumsum(x),
    "softmax": lambda x: F.softmax(x, axis=-1),
    "norm": lambda x: mg.linalg.norm(x),
    "np.linalg.inv": lambda x: np.linalg.inv(x),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "BatchNorm1d": lambda x: nn.BatchNorm1d(4)(x),
    "cross_entropy": lambda x: F.cross_entropy(target=mg.arange(4), input=x),
    "MSELoss": lambda x: nn.MSELoss()(x, x.T),
}


@both_types
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_give_the_low_type_and_float32_gradients(name, low):
    def run(enabled):
        mg.random.seed(0)
        x = mg.tensor(normal(4, 4), requires_grad=True)
        with mg.autocast(low, enabled=enabled):
            y = PRODUCTS[name](x)
        return y, *mg.gradients(y, x, mg.ones_like(y))

    (y, grad), (exact, exact_grad) = run(True), run(False)
    assert (y.dtype, grad.dtype, exact.dtype) == (low, np.float32, np.float32)
    assert_allclose(y.astype("float32").numpy(), exact.numpy(), rtol=0.03, atol=0.03)
    assert_allclose(grad.numpy(), exact_grad.numpy(), rtol=0.03, atol=0.05)


@both_types
@pytest.mark.parametrize("name", SUMS)
def test_sums_are_done_in_float32(name, low):
    x = mg.tensor(normal(4, 4)).astype(low)
    with mg.autocast(low):
        y = SUMS[name](x)
    assert_array_equal(y.numpy(), SUMS[name](x.astype("float32")).numpy(), strict=True)


def test_every_loss_and_norm_declares_full_precision():
    for name in F.__all__:
        if name.endswith(("_loss", "_norm")):
            assert getattr(F, name)._precision == "full", name


def test_other_types_and_functions_are_left_alone():
    with mg.autocast(mg.float16):
        for dtype in (np.float64, np.int64):
            assert (mg.eye(2, dtype=dtype) @ mg.eye(2, dtype=dtype)).sum().dtype == dtype
        assert [mg.tanh(mg.ones(2, dtype) + 1).dtype for dtype in (mg.float16, mg.float32)] == [mg.float16, mg.float32]


def test_a_model_agrees_with_pytorch():
    def run(lib, model, mode):
        with mode:
            loss = lib.nn.functional.cross_entropy(model(lib.tensor(normal(6, 5))), lib.arange(6) % 3)
        loss.backward()
        return np.concatenate([[loss.item()], *[p.grad.numpy().ravel() for p in model.parameters()]])

    torch.manual_seed(0)
    ours, theirs = (each.Sequential(each.Linear(5, 8), each.ReLU(), each.Linear(8, 3)) for each in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    assert_allclose(run(mg, ours, mg.autocast(mg.bfloat16)), run(torch, theirs, torch.autocast("cpu")), atol=3e-3)


def test_it_nests_decorates_and_stays_in_its_thread_and_task():
    seen = []

    @mg.autocast(mg.float16)
    async def low():
        await asyncio.sleep(0)
        seen.append(product_type())

    async def plain():
        seen.append(product_type())

    async def both():
        await asyncio.gather(low(), plain())

    asyncio.run(both())
    with mg.autocast(mg.bfloat16):
        with mg.autocast(enabled=False), mg.no_grad():
            seen.append(product_type())
        with pytest.raises(ValueError, match="matmul"):
            mg.ones(2) @ mg.ones(3)
        seen.append(product_type())
        (thread := threading.Thread(target=lambda: seen.append(product_type()))).start()
        thread.join()
    assert [*seen, product_type()] == [mg.float32, mg.float16, mg.float32, mg.bfloat16, mg.float32, mg.float32]


class Gram(mg.Op):
    inline = True

    def forward(self, x):
        return x @ x.T

    def backward(self, grad, out, x):
        return (grad + grad.T) @ x


@pytest.mark.parametrize("wrapper", [lambda f: f, mg.jit(strict=True)], ids=["eager", "jit"])
def test_backward_rules_and_custom_ops_are_exempt(wrapper):
    def gradient(x, low):
        with mg.autocast(enabled=False):
            y = x @ x
        with mg.autocast(mg.float16, enabled=low):
            return mg.gradients((Gram()(y) * y).mean(), x, create_graph=True)[0].detach()

    x = mg.tensor(normal(3, 3), requires_grad=True)
    assert_allclose(wrapper(gradient)(x, True).numpy(), gradient(x, False).numpy(), rtol=1e-5)


def test_jit_and_checkpoint_notice_it():
    x = mg.tensor(normal(3, 3), requires_grad=True)

    def f(x):
        return (x @ x).tanh() @ x

    jitted = mg.jit(f, strict=True)
    for dtype in (mg.float32, mg.float16, mg.bfloat16, mg.float32, mg.float16):
        with mg.autocast(dtype):
            results = [f(x), jitted(x), mg.checkpoint(f, x)]
        assert [y.dtype for y in results] == [dtype] * 3
        expected, *others = (mg.gradients(y.sum(), x)[0].numpy() for y in results)
        assert_allclose(others, [expected] * 2, rtol=1e-4)
    assert "compiled 6 times" in jitted.explain()


class Counting(mg.optim.Optimizer):
    """A user's optimizer, with a tensor that is not in `state`."""

    def __init__(self, params):
        super().__init__(params, {})
        self.count = mg.tensor(0)

    @mg.no_grad()
    def step(self):
        self.count += 1
        for p in self.param_groups[0]["params"]:
            p -= 0.1 * p.grad / self.count


OPTIMIZERS = {
    "SGD": lambda lib, params: lib.optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.5),
    "AdamW": lambda lib, params: lib.optim.AdamW(params, lr=0.1),
    "own": lambda lib, params: Counting(params),
}
# Some steps overflow: the first three, before there is any state, and others once it has compiled.
WEIGHTS = [np.inf, np.nan, np.inf, 1, np.inf, 1, 2, 1, 1, np.nan, np.inf, 1, 3, 1, 1, 1, 2, 1]


def scaled_training(lib, name):
    p = lib.nn.Parameter(lib.tensor(normal(5)))
    optimizer = OPTIMIZERS[name](lib, [p])
    scaler = (mg.optim if lib is mg else torch.amp).GradScaler("cpu", 64.0, 4.0, 0.25, 3)

    def step(weight):
        optimizer.zero_grad()
        scaler.scale(((p - 1) ** 2 * weight).sum()).backward()
        scaler.unscale_(optimizer)
        lib.nn.utils.clip_grad_norm_([p], 4.0)
        scaler.step(optimizer)
        scaler.update()

    return p, scaler, step


def history(lib, p, scaler, step, weights=WEIGHTS):
    return [step(lib.tensor(float(weight))) or [*p.tolist(), scaler.get_scale()] for weight in weights]


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_scaler_follows_pytorch(name):
    ours, theirs = scaled_training(mg, name), scaled_training(torch, name)
    assert_allclose(history(mg, *ours), history(torch, *theirs), rtol=1e-5, atol=1e-6)
    assert ours[1].state_dict() == theirs[1].state_dict()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scaled_step_compiles(name):
    p, scaler, step = scaled_training(mg, name)
    step = mg.jit(step, strict=True)
    got = history(mg, p, scaler, step, WEIGHTS[:7])
    got += history(mg, p, scaler, step, WEIGHTS[7:])
    assert_allclose(got, history(mg, *scaled_training(mg, name)), rtol=1e-5, atol=1e-6)
    # Skipping a user's own step takes a branch in Python, and so does skipping a first step with dampening.
    expected = {"AdamW": ("whole", 1), "SGD": ("whole", 4), "own": ("deferred", 3)}[name]
    assert way(step) == expected[0] and compilations(step) <= expected[1]


def test_jit_notices_a_loaded_scaler_and_a_failed_load_changes_nothing():
    saved = {"scale": 8.0, "growth_factor": 8.0, "backoff_factor": 0.5, "growth_interval": 2, "_growth_tracker": 1}
    p, scaler, step = scaled_training(mg, "SGD")
    step = mg.jit(step, strict=True)
    history(mg, p, scaler, step, [1] * 4)
    scaler.load_state_dict(saved)
    for bad in ({}, saved | {"scale": 2.0, "backoff_factor": 2.0}):
        with pytest.raises(ValueError, match="GradScaler"):
            scaler.load_state_dict(bad)
    assert [row[-1] for row in history(mg, p, scaler, step, [1, 1, np.inf])] == [64, 64, 32]


@pytest.mark.parametrize("jitted", [False, True])
def test_training_goes_on_after_any_number_of_overflows(jitted):
    p, scaler, step = scaled_training(mg, "SGD")
    rows = history(mg, p, scaler, mg.jit(step, strict=True) if jitted else step, [1] * 2 + [np.inf] * 100 + [1])
    twin = history(mg, *scaled_training(mg, "SGD"), [1] * 3)
    assert_allclose(rows[-1][:-1], twin[-1][:-1], rtol=1e-4)


def test_an_update_outside_the_jitted_step_is_right():
    p = nn.Parameter([1.0])
    optimizer, scaler = mg.optim.SGD([p], lr=0.25), mg.optim.GradScaler()

    @mg.jit
    def step(weight):
        optimizer.zero_grad()
        scaler.scale(p.sum() * weight).backward()
        scaler.step(optimizer)

    [(step(weight), scaler.update()) for weight in (1.0, 1.0, np.inf, 1.0)]
    assert (p.item(), scaler.get_scale()) == (0.25, 2**15)


@pytest.mark.usefixtures("stand_in_cupy")
def test_the_scale_follows_the_loss_to_its_device():
    p = nn.Parameter(StandIn(np.ones(1, np.float32)))
    optimizer, scaler = mg.optim.SGD([p], lr=0.25), mg.optim.GradScaler()
    for weight in (1.0, np.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(p.sum() * weight).backward()
        scaler.step(optimizer), scaler.update(), scaler.load_state_dict(scaler.state_dict())
    assert (p.item(), scaler.get_scale()) == (0.5, 2**15)


def test_a_disabled_scaler_just_steps():
    p = nn.Parameter([1.0])
    optimizer, scaler = mg.optim.SGD([p], lr=0.25), mg.optim.GradScaler(enabled=False)
    scaler.scale(p.sum()).backward()
    scaler.unscale_(optimizer), scaler.step(optimizer), scaler.update()
    assert (p.item(), scaler.get_scale(), scaler.state_dict()) == (0.75, 1, {})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s, o: mg.autocast("cuda"), TypeError, "not the device"),
        (lambda s, o: mg.autocast(mg.float64), ValueError, "float64"),
        (lambda s, o: mg.optim.GradScaler(1024.0), TypeError, "init_scale=1024"),
        (lambda s, o: mg.optim.GradScaler(growth_factor=1), ValueError, "growth_factor"),
        (lambda s, o: s.update(), RuntimeError, "needs a step"),
        (lambda s, o: (s.unscale_(o), s.unscale_(o)), RuntimeError, "unscaled"),
        (lambda s, o: (s.step(o), s.step(o)), RuntimeError, "has stepped"),
        (lambda s, o: s.step(o, closure=print), RuntimeError, "closure"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call(mg.optim.GradScaler(), mg.optim.SGD([nn.Parameter(1.0)]))
