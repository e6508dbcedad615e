"""Optimizers, against PyTorch's trajectories."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch
from stand_in import StandIn

import minigrad as mg

SHAPES = [(3, 4), (5,), ()]
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.0)}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1, "foreach": False}),
    ("AdamW", {"lr": 0.1, "betas": (0.9, 0.5), "weight_decay": 0.3, "amsgrad": True, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.5, "centered": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.3, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2, "maximize": True}),
    ("RAdam", {"lr": 0.1}),
    ("RAdam", {"lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.1, "maximize": True}),
    ("RAdam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("NAdam", {"weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"lr": 0.1, "eps": 0.01, "momentum_decay": 0.5, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("Adamax", {}),
    ("Adamax", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.5, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
]
every_setting = pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
with_state = pytest.mark.parametrize(
    ("name", "settings"), [SETTINGS[3], SETTINGS[9], SETTINGS[14]], ids=["SGD", "Adam", "RMSprop"]
)


@pytest.fixture
def wide_scalars():
    """PyTorch keeps the product of NAdam's momenta in its default type."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def parameters(lib, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [lib.nn.Parameter(lib.tensor(np.array(rng.normal(size=shape), dtype))) for shape in SHAPES]


def make(lib, name, settings, dtype=np.float64):
    return getattr(lib.optim, name)(parameters(lib, dtype), **settings)


def held(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def position(optimizer):
    return np.concatenate([p.detach().numpy().ravel() for p in held(optimizer)])


def descend(optimizer, steps):
    """Follow a quadratic whose minimum moves with the step's number, in either library."""
    for step in steps:
        for p in held(optimizer):
            p.grad = 2 * (p.detach() - float(np.sin(step))) if p.requires_grad else None
        optimizer.step()
    return position(optimizer)


@every_setting
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-5)])
@pytest.mark.usefixtures("wide_scalars")
def test_trajectories_are_pytorchs(name, settings, dtype, tolerance):
    ours, theirs = (descend(make(lib, name, settings, dtype), range(50)) for lib in (mg, torch))
    assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


@with_state
def test_groups_freezing_and_changed_settings_act_as_in_pytorch(name, settings):
    def run(lib):
        first, second, third = parameters(lib)
        optimizer = getattr(lib.optim, name)([{"params": [first]}, {"params": second, "lr": 0.01}], **settings)
        second.requires_grad_(False)
        frozen = descend(optimizer, range(3))
        assert second not in optimizer.state
        second.requires_grad_(True)
        optimizer.add_param_group({"params": [third], "weight_decay": 0.5})
        optimizer.param_groups[0]["lr"] = 0.03
        return np.concatenate([frozen, descend(optimizer, range(3, 9))])

    assert_allclose(run(mg), run(torch), rtol=1e-11)


@every_setting
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.sampled(2)
def test_a_resumed_run_equals_the_unbroken_one(name, settings, dtype):
    unbroken = make(mg, name, settings, dtype)
    descend(unbroken, range(28))  # shortly before Adam flushes its moments
    state, weights = unbroken.state_dict(), copy.deepcopy(held(unbroken))
    expected = descend(unbroken, range(28, 35))  # which must leave the snapshot as it was
    for saved in (state, state, pickle.loads(pickle.dumps(state))):
        resumed = getattr(mg.optim, name)(copy.deepcopy(weights), lr=123.0)
        resumed.load_state_dict(saved)
        assert_array_equal(descend(resumed, range(28, 35)), expected)


@every_setting
@pytest.mark.usefixtures("wide_scalars")
def test_resuming_from_pytorchs_state_dict(name, settings):
    theirs = make(torch, name, settings)
    descend(theirs, range(5))
    ours = getattr(mg.optim, name)([mg.nn.Parameter(p.detach()) for p in held(theirs)])
    ours.load_state_dict(theirs.state_dict())
    assert_allclose(descend(ours, range(5, 10)), descend(theirs, range(5, 10)), rtol=1e-11)


@with_state
def test_the_state_has_pytorchs_layout_and_refuses_writes(name, settings):
    ours, theirs = make(mg, name, settings), make(torch, name, settings)
    for optimizer in (ours, theirs):
        descend(optimizer, range(3))
    got, expected = ours.state_dict(), theirs.state_dict()
    assert got["param_groups"][0].items() <= expected["param_groups"][0].items()
    for number, state in expected["state"].items():
        assert got["state"][number].keys() == state.keys()
        for key, value in got["state"][number].items():
            assert_allclose(value.numpy(), state[key].numpy(), rtol=1e-11)
            with pytest.raises(TypeError, match="snapshot"):
                value[...] = 0


@with_state
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"groups of \[2\]"),
        (lambda saved: saved["param_groups"][0].update(lr=-1.0), "lr"),
        (lambda saved: saved["state"].update({7: {}}), r"\[7\]"),
        (lambda saved: saved["state"].update({2: saved["state"][1]}), r"shape \(5,\)"),
    ],
)
def test_a_failed_load_changes_nothing(name, settings, damage, message):
    optimizer, twin, other = (make(mg, name, {**settings, "lr": lr}) for lr in (0.1, 0.1, 0.2))
    for each in (optimizer, twin, other):
        descend(each, range(3))
    saved = other.state_dict()
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_array_equal(descend(optimizer, range(3)), descend(twin, range(3)))


@with_state
def test_float16_parameters_have_float32_state(name, settings):
    ours = make(mg, name, settings, np.float16)
    got = descend(ours, range(5))
    assert got.dtype == np.float16
    assert_allclose(got, descend(make(torch, name, settings), range(5)), atol=5e-3)
    assert all(v.dtype == np.float32 for state in ours.state.values() for key, v in state.items() if key != "step")


def test_adam_leaves_a_float16_parameter_with_gradient_zero_unchanged():
    optimizer = make(mg, "Adam", {}, np.float16)
    before = position(optimizer)
    for p in held(optimizer):
        p.grad = mg.zeros_like(p)
    optimizer.step()
    assert_array_equal(position(optimizer), before)


@every_setting
def test_a_step_changes_no_gradient_and_no_array_handed_out(name, settings):
    optimizer = make(mg, name, settings)
    descend(optimizer, range(1))
    p = held(optimizer)[0]
    array, values, gradient = p.numpy(), p.tolist(), p.grad.tolist()
    optimizer.step()
    assert array.tolist() == values != p.tolist()
    assert p.grad.tolist() == gradient
    assert p.is_leaf


@pytest.mark.parametrize(("name", "settings"), [SETTINGS[at] for at in (10, 11, 14, 16, 19, 21, 23, 25)], ids=str)
def test_compiled_steps_follow_eager_ones(name, settings):
    def run(wrapper):
        optimizer = make(mg, name, settings)

        @wrapper
        def step(target):
            optimizer.zero_grad()
            sum(((p - target) ** 2).sum() for p in held(optimizer)).backward()
            optimizer.step()

        for number in range(8):
            step(float(np.sin(number)))
        return position(optimizer)

    assert_allclose(run(mg.jit(strict=True)), run(lambda step: step), rtol=1e-11)


def test_a_state_dict_survives_a_file_even_with_numpy_settings(tmp_path):
    settings = {"lr": np.float32(0.1), "betas": np.array([0.5, 0.9]), "amsgrad": np.True_}
    optimizer, resumed = make(mg, "AdamW", settings), make(mg, "AdamW", {})
    mg.save(optimizer.state_dict(), tmp_path / "state")
    resumed.load_state_dict(mg.load(tmp_path / "state"))
    assert_array_equal(descend(resumed, range(3)), descend(optimizer, range(3)))


def test_groups_keep_their_names_and_their_dicts_as_in_pytorch():
    def shown(lib):
        group = {"params": lib.nn.Linear(1, 1).named_parameters()}
        optimizer = lib.optim.Optimizer([group, {"params": lib.nn.Linear(1, 1).named_parameters()}], {"lr": 1})
        group["lr"] = 2
        return repr(optimizer), optimizer.state_dict()

    assert shown(mg) == shown(torch)


def test_a_closure_is_recorded_even_under_no_grad():
    p = mg.nn.Parameter(3.0)

    def closure():
        (loss := p * p).backward()
        return loss

    with mg.no_grad():
        assert mg.optim.SGD([p], lr=0.25).step(closure).item() == 9
    assert p.item() == 1.5


def test_a_users_optimizer_gets_groups_and_state_dicts():
    class Decaying(mg.optim.Optimizer):
        @mg.no_grad()
        def step(self):
            for p in held(self):
                self.state[p]["count"] = count = self.state[p].get("count", 0) + 1
                p -= self.param_groups[0]["lr"] / count * p.grad

    p = mg.nn.Parameter(0.0)
    p.grad = mg.tensor(1.0)
    first, second = Decaying([p], {"lr": 1.0}), Decaying([p], {"lr": 9.0})
    first.step()
    second.load_state_dict(first.state_dict())
    second.step()
    assert p.item() == -1.5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: mg.optim.SGD(p), TypeError, "iterable"),
        (lambda p: mg.optim.SGD([]), ValueError, "no parameters"),
        (lambda p: mg.optim.SGD([p, p]), ValueError, "twice"),
        (lambda p: mg.optim.SGD([p * 2]), ValueError, "leaves"),
        (lambda p: mg.optim.SGD([np.ones(1)]), TypeError, "ndarray"),
        (lambda p: mg.optim.SGD([{"params": {p}}]), TypeError, "set"),
        (lambda p: mg.optim.SGD(mg.nn.Linear(1, 1)), TypeError, r"model.parameters\(\), not a Linear"),
        (lambda p: mg.optim.SGD([{"parameters": [p]}]), TypeError, 'the key "params"'),
        (lambda p: mg.optim.SGD([p], lr="1e-3"), TypeError, "lr must be a number, not '1e-3'"),
        (lambda p: mg.optim.SGD([p], lr=-1), ValueError, "lr"),
        (lambda p: mg.optim.SGD([p], momentum=float("nan")), ValueError, "momentum"),
        (lambda p: mg.optim.SGD([p], nesterov=True), ValueError, "nesterov"),
        (lambda p: mg.optim.AdamW([p], fuse=True), TypeError, "AdamW.*fuse"),
        (lambda p: mg.optim.RMSprop([p], differentiable=True), ValueError, "differentiable"),
        (lambda p: mg.optim.RMSprop([p]).load_state_dict(mg.optim.SGD([p]).state_dict()), ValueError, "alpha"),
        (lambda p: mg.optim.LBFGS([p], line_search_fn="armijo"), ValueError, "strong_wolfe"),
        (lambda p: mg.optim.LBFGS([p]).add_param_group({"params": []}), ValueError, "one group"),
        (lambda p: mg.optim.LBFGS([p]).step(lambda: None), TypeError, "return the loss"),
        (lambda p: mg.optim.RMSprop([p], alpha=1.5), ValueError, "alpha"),
        (lambda p: mg.optim.Adam([p], betas=(0.9, 1.0)), ValueError, "betas"),
        (lambda p: mg.optim.Adam([{"params": [p], "eps": -1.0}]), ValueError, "eps"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(mg.nn.Parameter([1.0]))


def valley(optimizer):
    """The closure of a loss that is not convex, in either library."""
    first, second, third = held(optimizer)

    def closure():
        optimizer.zero_grad()
        loss = 10 * ((first[1:] - first[:-1] ** 2) ** 2).sum() + ((first - third) ** 2).sum() + (third - 1) ** 2
        (loss := loss + ((3 * second).sin() + second**2).sum()).backward()
        return loss

    return closure


def minimize(optimizer, steps, closure=None):
    closure = closure or valley(optimizer)
    return np.array([[optimizer.step(closure).item(), *position(optimizer)] for _ in range(steps)])


WOLFE = {"line_search_fn": "strong_wolfe"}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"lr": 0.1, "max_iter": 1}, 50),
        ({"lr": 0.3, "max_iter": 4, "history_size": 3, "tolerance_change": 1e-4}, 15),
        (WOLFE, 3),
        (WOLFE | {"lr": 30, "max_iter": 2, "max_eval": 9, "history_size": 2}, 12),
        (WOLFE | {"lr": 1e-3, "max_iter": 3, "max_eval": 4, "tolerance_grad": 0.5}, 12),
    ],
    ids=str,
)
def test_lbfgs_follows_pytorch(settings, steps):
    ours, theirs = make(mg, "LBFGS", settings), make(torch, "LBFGS", settings)
    assert_allclose(minimize(ours, steps), minimize(theirs, steps), atol=1e-7)
    counts = [[each.state_dict()["state"][0][key] for key in ("n_iter", "func_evals")] for each in (ours, theirs)]
    assert counts[0] == counts[1]


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("source", [mg, torch], ids=["ours", "PyTorch's"])
def test_lbfgs_resumes(source, tmp_path):
    unbroken = make(source, "LBFGS", WOLFE | {"max_iter": 4})
    minimize(unbroken, 2)
    resumed, saved = mg.optim.LBFGS([mg.nn.Parameter(p.detach()) for p in held(unbroken)]), unbroken.state_dict()
    if source is mg:
        mg.save(saved, tmp_path / "state")
        saved = mg.load(tmp_path / "state")
    resumed.load_state_dict(saved)
    assert_allclose(minimize(resumed, 3), minimize(unbroken, 3), rtol=0, atol=0 if source is mg else 1e-9)
    with pytest.raises(ValueError, match=r"shape \(18,\), not \(3,\)"):
        mg.optim.LBFGS([mg.nn.Parameter(0.0) for _ in SHAPES]).load_state_dict(saved)


def test_the_line_search_backs_away_from_nan():
    p = mg.nn.Parameter([3.0])
    optimizer = mg.optim.LBFGS([p], lr=50, max_eval=100, **WOLFE)

    def closure():
        optimizer.zero_grad()
        (loss := (p - p.log()).sum()).backward()
        return loss

    optimizer.step(closure)
    assert p.item() == pytest.approx(1, abs=1e-2)


def test_lbfgs_takes_a_compiled_closure_or_is_itself_deferred():
    eager, inner, outer = (make(mg, "LBFGS", WOLFE | {"max_iter": 3}) for _ in range(3))
    expected = minimize(eager, 3)
    assert_allclose(minimize(inner, 3, mg.jit(valley(inner), strict=True)), expected, atol=1e-9)
    step = mg.jit(lambda: outer.step(valley(outer)))
    losses = [step().item() for _ in range(3)]
    assert_allclose(losses, expected[:, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "settings"), [*[SETTINGS[at] for at in (3, 11, 14, 16, 19, 21, 23, 25)], ("LBFGS", WOLFE)], ids=str
)
@pytest.mark.usefixtures("stand_in_cupy")
def test_loaded_state_goes_to_the_device_of_its_parameter(name, settings):
    optimizer = make(mg, name, settings | ({"max_iter": 3} if name == "LBFGS" else {"lr": 0.001}))
    for place in (StandIn, np.asarray):
        minimize(optimizer, 1)
        moved = getattr(mg.optim, name)([mg.nn.Parameter(place(p.numpy())) for p in held(optimizer)])
        moved.load_state_dict(optimizer.state_dict())
        assert_allclose(minimize(moved, 2), minimize(optimizer, 2), rtol=1e-9)
        optimizer = moved


eager_and_jitted = pytest.mark.parametrize("wrapper", [lambda step: step, mg.jit(strict=True)], ids=["eager", "jit"])


def stepper(optimizer, wrapper):
    """A function that steps with the gradient that it is given."""

    def step(grad):
        for p in held(optimizer):
            p.grad = mg.broadcast_to(grad, p.shape).astype(p.dtype)
        optimizer.step()

    step = wrapper(step)
    return lambda grad: step(mg.tensor(np.array(grad, np.float64)))


def named(*groups):
    """Adam on groups of named parameters, with moments that tell them apart."""
    params = [{"params": [(name, mg.nn.Parameter(0.0)) for name in names.split()]} for names in groups]
    optimizer = mg.optim.Adam(params, betas=(0, 0))
    for number, p in enumerate(held(optimizer)):
        p.grad = mg.tensor(float(number))
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("saved", "own", "order"),
    [
        (["a b", "c d e"], ["b a", "e c d"], [1, 0, 4, 2, 3]),
        (["module.a module.b"], ["b a"], [1, 0]),
        (["a b", "a b"], ["a b", "b a"], [0, 1, 3, 2]),
        (["a b"], ["a renamed"], [0, 1]),
        (["a b a"], ["a b a"], [0, 1, 2]),
        (["a", "b"], ["b", "a"], None),
        (["a b"], ["b c"], None),
        (["a b a"], ["a a b"], None),
    ],
)
def test_the_state_of_named_parameters_loads_by_name(saved, own, order):
    optimizer = named(*own)
    if order is None:
        with pytest.raises(ValueError, match="where the optimizer has"):
            optimizer.load_state_dict(named(*saved).state_dict())
    else:
        optimizer.load_state_dict(named(*saved).state_dict())
    means = [optimizer.state[p]["exp_avg"].item() for p in held(optimizer)]
    assert means == (order or sorted(means))
    assert [" ".join(group["param_names"]) for group in optimizer.param_groups] == own


def test_lbfgs_state_follows_its_parameters_by_name():
    def lbfgs(params, order):
        optimizer = mg.optim.LBFGS([(name, params[name]) for name in order], lr=0.1, max_iter=2)
        return optimizer, lambda: (
            optimizer.zero_grad(),
            (loss := params["a"] ** 4 + params["b"] ** 2).backward(),
            loss,
        )[2]

    first, closure = lbfgs({"a": mg.nn.Parameter(1.0), "b": mg.nn.Parameter(2.0)}, "ab")
    first.step(closure)
    second, _ = lbfgs({"a": mg.nn.Parameter(1.0), "b": mg.nn.Parameter(2.0)}, "ba")
    with pytest.raises(ValueError, match="same order"):
        second.load_state_dict(first.state_dict())


SMALL_STEPS = [
    ("Adam", {}, 1),
    ("Adam", {"lr": 1e-4, "amsgrad": True}, 1),
    ("AdamW", {"weight_decay": 0.1}, 0),
    ("SGD", {"lr": 1e-4}, 1),
    ("SGD", {"lr": 1e-5, "momentum": 0.9, "weight_decay": 1}, 0),
    ("RMSprop", {"lr": 1e-4}, 1),
    ("Adagrad", {"lr": 1e-3}, 1),
]


@eager_and_jitted
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("name", "settings", "grad"), SMALL_STEPS, ids=str)
@pytest.mark.sampled(3)
def test_small_updates_of_a_16_bit_parameter_add_up(name, settings, grad, dtype, wrapper):
    p, q = mg.nn.Parameter(mg.ones(2, dtype)), torch.nn.Parameter(torch.ones(2))
    step, theirs = (
        stepper(getattr(mg.optim, name)([p], **settings), wrapper),
        getattr(torch.optim, name)([q], **settings),
    )
    q.grad = torch.full_like(q, grad)
    for _ in range(200):
        step(grad), theirs.step()
    assert p.dtype == dtype
    assert p.tolist() == q.to(getattr(torch, dtype)).tolist() != [1, 1]


@eager_and_jitted
def test_a_16_bit_parameter_can_be_written_and_loaded(wrapper, tmp_path):
    p = mg.nn.Parameter(mg.ones(2, mg.bfloat16))
    optimizer = mg.optim.Adam([p])
    step = stepper(optimizer, wrapper)
    for _ in range(100):
        step(1)
    mg.save([p.detach(), optimizer.state_dict()], tmp_path / "state")
    with mg.no_grad():
        p[0] = 0.5
    for _ in range(100):
        step(1)
    assert p.tolist() == mg.tensor([0.4, 0.8]).astype(mg.bfloat16).tolist()
    weights, saved = mg.load(tmp_path / "state")
    del saved["state"][0]["master_param"]  # as PyTorch and the first release save it
    optimizer.load_state_dict(saved)
    with mg.no_grad():
        p[...] = weights
    for _ in range(100):
        step(1)
    assert_allclose(p.tolist(), [0.8, 0.8], atol=2**-8)


def test_lbfgs_adds_up_small_updates_of_a_16_bit_parameter():
    p = mg.nn.Parameter(mg.ones(1, mg.bfloat16))
    optimizer = mg.optim.LBFGS([p], lr=1e-3, max_iter=1)
    for _ in range(200):
        optimizer.step(lambda: (optimizer.zero_grad(), (loss := p.sum()).backward(), loss)[2])
        optimizer.load_state_dict(optimizer.state_dict())
    assert p.item() == pytest.approx(0.8, abs=2**-9)


FORGETFUL = [
    ("Adam", {"betas": (0.5, 0.5)}),
    ("AdamW", {"betas": (0.5, 0.5), "weight_decay": 0, "maximize": True}),
    ("RMSprop", {"alpha": 0.5}),
    ("RMSprop", {"alpha": 0.5, "momentum": 0.5}),
]


@eager_and_jitted
@pytest.mark.parametrize(("name", "settings"), FORGETFUL, ids=str)
@pytest.mark.parametrize("spike", [1e21, -3e38])
@pytest.mark.sampled(3)
def test_a_huge_gradient_does_not_stop_a_parameter(name, settings, spike, wrapper):
    p, q = mg.nn.Parameter(mg.zeros(2)), torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))
    step = stepper(getattr(mg.optim, name)([p], lr=0.1, **settings), wrapper)
    theirs, moves = getattr(torch.optim, name)([q], lr=0.1, **settings), []
    for grad in [[1, 1]] * 3 + [[spike, 1]] + [[1, 1]] * 300:
        before, q.grad = np.array([p.tolist(), q.tolist()]), torch.tensor(grad, dtype=q.dtype)
        step(grad), theirs.step()
        moves.append(np.array([p.tolist(), q.tolist()]) - before)
    for ours, exact in (moves[3], moves[-1]):
        assert_allclose(ours, exact, rtol=1e-4)


@eager_and_jitted
@pytest.mark.parametrize(
    ("name", "settings"), [("Adam", {}), ("Adam", {"amsgrad": True}), ("Adagrad", {}), ("RMSprop", {"centered": True})]
)
@pytest.mark.parametrize(("dtype", "huge"), [("float32", 1e30), ("bfloat16", 1e30), ("float64", 1e200)])
def test_huge_gradients_take_the_steps_of_small_ones(name, settings, dtype, huge, wrapper):
    p = mg.nn.Parameter(mg.zeros(3, dtype))
    step = stepper(getattr(mg.optim, name)([p], **settings), wrapper)
    for _ in range(4):
        step([1, huge, np.inf])
    assert p[1].item() == pytest.approx(p[0].item(), rel=1e-2)
    assert np.isnan(p[2].item())


@pytest.mark.parametrize(("name", "settings"), FORGETFUL[::2], ids=str)
def test_loaded_state_that_has_overflowed_recovers(name, settings):
    theirs = getattr(torch.optim, name)([q := torch.nn.Parameter(torch.zeros(1))], lr=0.1, **settings)
    q.grad = torch.full_like(q, 1e21)
    theirs.step()
    optimizer = getattr(mg.optim, name)([p := mg.nn.Parameter([0.0])])
    optimizer.load_state_dict(theirs.state_dict())
    step = stepper(optimizer, lambda step: step)
    *_, before, after = [step(1) or p.item() for _ in range(300)]
    assert before - after == pytest.approx(0.1, rel=1e-3)


@eager_and_jitted
@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad", "NAdam", "Adadelta"])
def test_an_eps_of_zero_does_not_divide_zero_by_zero(name, wrapper):
    step = stepper(getattr(mg.optim, name)([p := mg.nn.Parameter([1.0])], eps=0), wrapper)
    assert [step(0) or p.item() for _ in range(3)] == [1, 1, 1]
