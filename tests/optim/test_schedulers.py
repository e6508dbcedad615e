"""Schedulers, against PyTorch's rates."""

import copy
import io
import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from minigrad.optim import lr_scheduler


class Decay:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, epoch):
        return self.rate**epoch


def subclass(s, optimizer):
    class InverseRoot(s.LRScheduler):
        def __init__(self, optimizer, warmup):
            self.warmup = warmup
            super().__init__(optimizer)

        def get_lr(self):
            return [base / math.sqrt(max(self._step_count, self.warmup)) for base in self.base_lrs]

    return InverseRoot(optimizer, 4)


# Each makes a scheduler, or a list of them, from either library's module.
SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 7, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, np.array([0, 30, 5, 30]), 0.5),
    "exponential": lambda s, o: s.ExponentialLR(o, np.float64(0.9)),
    "constant": lambda s, o: s.ConstantLR(o, 0.25, 20),
    "linear": lambda s, o: s.LinearLR(o),
    "linear to zero": lambda s, o: s.LinearLR(o, 1.0, 0.0, 30),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 13, 0.001),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 6),
    "longer restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.001),
    "one cycle": lambda s, o: s.OneCycleLR(o, [0.5, 0.2], 50),
    "three phases": lambda s, o: s.OneCycleLR(o, 0.5, None, 5, 11, 0.25, "linear", True, 0.5, [0.9, 0.8], 5, 10, True),
    "one cycle, fixed momentum": lambda s, o: s.OneCycleLR(o, 0.5, 50, cycle_momentum=False),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=2, factor=0.5, cooldown=2, min_lr=[0.01, 0]),
    "plateau of a score": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 1, 0.3, "abs", eps=1e-3),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda epoch: 1 / (1 + epoch), Decay(0.9)]),
    "subclass": subclass,
    "polynomial": lambda s, o: s.PolynomialLR(o, 40, 2.5),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, [lambda epoch: 1 - 1 / (2 + epoch), Decay(0.999)]),
    "cyclic": lambda s, o: s.CyclicLR(o, [0.01, 0.02], 0.5, 3, 5, "triangular2"),
    "cyclic by step": lambda s, o: s.CyclicLR(o, 0.01, 0.5, 6, mode="exp_range", gamma=0.9, cycle_momentum=False),
    "cyclic by function": lambda s, o: s.CyclicLR(o, 0.01, 0.5, 4, 0, scale_fn=Decay(0.9), max_momentum=0.95),
    "sequential polynomial": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o), s.PolynomialLR(o, 30), s.MultiplicativeLR(o, Decay(0.99))], [5, 25]
    ),
    "swa": lambda s, o: (mg if s is lr_scheduler else torch).optim.swa_utils.SWALR(o, [0.01, 0.05], 30),
    "swa at once": lambda s, o: (mg if s is lr_scheduler else torch).optim.swa_utils.SWALR(o, 0.01, 0, "linear"),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, 1.0, 8), s.CosineAnnealingLR(o, 20), s.ConstantLR(o), s.StepLR(o, 3)], [8, 25, 35]
    ),
    "sequential restarts": lambda s, o: s.SequentialLR(o, [s.ConstantLR(o), s.CosineAnnealingWarmRestarts(o, 7)], [4]),
    "chain": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 30), s.ExponentialLR(o, 0.9)]),
    "chain with a floor": lambda s, o: s.ChainedScheduler(
        [s.LinearLR(o, 0.1, total_iters=5), s.CosineAnnealingLR(o, 1000, eta_min=1e-3)]
    ),
    "chain by hand": lambda s, o: [s.LinearLR(o, total_iters=30), s.CosineAnnealingLR(o, 40), s.StepLR(o, 4, 0.7)],
}
every_schedule = pytest.mark.parametrize("name", SCHEDULES)


def optimizer_of(lib, kind="Adam"):
    first, second = (lib.nn.Parameter(lib.zeros(1)) for _ in range(2))
    return getattr(lib.optim, kind)([{"params": [first]}, {"params": [second], "lr": 0.03}], lr=0.1)


def schedulers_of(lib, name, optimizer):
    made = SCHEDULES[name](lib.optim.lr_scheduler, optimizer)
    return made if isinstance(made, list) else [made]


def run(optimizer, schedulers, epochs):
    """The rates and momenta of each epoch, then what the last scheduler says it set."""
    rows = []
    for epoch in epochs:
        rows.append([x for g in optimizer.param_groups for x in (g["lr"], g.get("momentum", g.get("betas", [0])[0]))])
        optimizer.step()
        for each in schedulers:
            each.step(*[2 + math.sin(epoch) - epoch / 200] * (type(each).__name__ == "ReduceLROnPlateau"))
        rows[-1] += schedulers[-1].get_last_lr()
    return rows


def started(lib, name, kind="Adam"):
    optimizer = optimizer_of(lib, kind)
    return optimizer, schedulers_of(lib, name, optimizer)


def through_a_file(state):
    file = io.BytesIO()
    mg.save(state, file)
    return mg.load(io.BytesIO(file.getvalue()))


@every_schedule
@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_rates_and_momenta_are_pytorchs(name, kind):
    ours, theirs = (run(*started(lib, name, kind), range(50)) for lib in (mg, torch))
    assert_allclose(ours, theirs, rtol=1e-9, atol=1e-16)


@every_schedule
@pytest.mark.parametrize("source", [mg, torch], ids=["ours", "PyTorch's"])
@pytest.mark.parametrize("order", ["optimizer first", "scheduler first", "scheduler made late"])
def test_resuming_in_any_order(name, source, order):
    optimizer, schedulers = started(source, name)
    run(optimizer, schedulers, range(20))
    saved = [each.state_dict() for each in (optimizer, *schedulers)]
    saved = saved if source is mg else copy.deepcopy(saved)  # ours must be snapshots as they are
    expected = run(optimizer, schedulers, range(20, 50))
    saved = through_a_file(saved) if source is mg else saved

    optimizer = optimizer_of(mg)
    if order == "scheduler made late":
        optimizer.load_state_dict(saved[0])
    schedulers = schedulers_of(mg, name, optimizer)
    if order == "optimizer first":
        optimizer.load_state_dict(saved[0])
    pairs = list(zip(schedulers, saved[1:]))
    for scheduler, state in pairs if source is torch and order == "scheduler made late" else reversed(pairs):
        scheduler.load_state_dict(state)
    if order == "scheduler first":
        optimizer.load_state_dict(saved[0])
    tolerance = 0 if source is mg else 1e-9
    assert_allclose(run(optimizer, schedulers, range(20, 50)), expected, rtol=tolerance, atol=tolerance * 1e-7)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", list(SCHEDULES)[:12])
def test_jumping_to_an_epoch(name):
    def rates(lib):
        optimizer, [scheduler] = started(lib, name)
        optimizer.step()
        return [scheduler.step(epoch) or scheduler.get_last_lr() for epoch in (1.5, 3, 10.25, 31, 44)]

    assert_allclose(rates(mg), rates(torch), rtol=1e-9, atol=1e-16)


@pytest.mark.parametrize(
    ("kind", "arguments"), [("ExponentialLR", [0.9]), ("CosineAnnealingLR", [30]), ("StepLR", [3])]
)
def test_last_epoch_resumes_as_in_pytorch(kind, arguments):
    def rates(lib):
        optimizer, make = optimizer_of(lib), getattr(lib.optim.lr_scheduler, kind)
        run(optimizer, [make(optimizer, *arguments)], range(7))
        return run(optimizer, [make(optimizer, *arguments, last_epoch=6)], range(9))

    assert_allclose(rates(mg), rates(torch), rtol=1e-9)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["_schedulers"][3].pop("gamma"), "lacks.*gamma"),
        (lambda saved: saved["_schedulers"][1].update(T_max="20"), "T_max must be a number"),
        (lambda saved: saved["_schedulers"].pop(), "3 entries, not 4"),
        (lambda saved: saved["_optimizer_lrs"].pop(), "2 groups"),
    ],
)
def test_a_failed_load_changes_nothing(damage, message):
    ours, twin, other = (started(mg, "sequential") for _ in range(3))
    run(*other, range(12))
    damage(saved := other[1][0].state_dict())
    with pytest.raises(ValueError, match=message):
        ours[1][0].load_state_dict(saved)
    assert run(*ours, range(50)) == run(*twin, range(50))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, o: s.StepLR(o, 0), "step_size"),
        (lambda s, o: s.StepLR(o, 2, last_epoch=3), "load the optimizer"),
        (lambda s, o: s.MultiStepLR(o, [2.5]), "whole"),
        (lambda s, o: s.LinearLR(o, 0.0), "start_factor"),
        (lambda s, o: s.OneCycleLR(o, 0.1, epochs=3), "total_steps"),
        (lambda s, o: s.OneCycleLR(o, [0.1], 10), "max_lr has 1 entries"),
        (lambda s, o: s.OneCycleLR(o, 0.1, 10), "cycle_momentum=False"),
        (lambda s, o: s.OneCycleLR(o, 0.1, 10, cycle_momentum=False).step(11), "total_steps is 10"),
        (lambda s, o: s.OneCycleLR(o, 0.1, 10, div_factor=0), "div_factor"),
        (lambda s, o: s.OneCycleLR(optimizer_of(mg), 0.1, 10, max_momentum=1), "below 1"),
        (lambda s, o: s.ReduceLROnPlateau(o, factor=-0.5), "at least 0"),
        (lambda s, o: s.SequentialLR(o, [s.ConstantLR(o)], [3]), "0 milestones"),
        (lambda s, o: s.SequentialLR(o, [s.ReduceLROnPlateau(o)], []), "metric"),
        (lambda s, o: s.ChainedScheduler([s.ConstantLR(o), s.ConstantLR(optimizer_of(mg))]), "another optimizer"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(lr_scheduler, optimizer_of(mg, "Adagrad"))


def fitting(kind="AdamW"):
    p = mg.nn.Parameter([1.0, -2.0])
    optimizer = getattr(mg.optim, kind)([p])

    def step():
        optimizer.zero_grad()
        (p**4).sum().backward()
        optimizer.step()

    return p, lr_scheduler.OneCycleLR(optimizer, 0.01, 12, cycle_momentum=kind != "Adagrad"), step


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "RMSprop", "Adagrad"])
def test_a_schedule_does_not_recompile_the_step(kind):
    (p, scheduler, step), (q, twin, eager) = fitting(kind), fitting(kind)
    step = mg.jit(step, strict=True)
    for _ in range(12):
        step(), scheduler.step(), eager(), twin.step()
    assert_allclose(p.numpy(), q.numpy(), rtol=1e-5)
    assert "runs as" in step.explain()
    assert "compiled 1 times" in step.explain()


def test_stepping_inside_jit():
    (p, scheduler, step), (q, twin, eager) = fitting(), fitting()
    both = mg.jit(lambda: (step(), scheduler.step()))
    for _ in range(6):
        both()
    for _ in range(6):
        eager(), twin.step()
    assert_allclose(p.numpy(), q.numpy(), rtol=1e-6)
    assert scheduler.state_dict() == twin.state_dict()


def test_jit_notices_the_last_rate():
    _, scheduler, _ = fitting()
    scaled = mg.jit(lambda x: x * scheduler.get_last_lr()[0], strict=True)
    for _ in range(3):
        assert scaled(mg.tensor(1.0)).item() == pytest.approx(scheduler.get_last_lr()[0])
        scheduler.step()


# Where PyTorch is wrong, the rates are derived by hand.


class Halving(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [group["lr"] / (2 if self.last_epoch else 1) for group in self.optimizer.param_groups]


class Harmonic(lr_scheduler.StepLR):
    def get_lr(self):
        return [base / self._step_count for base in self.base_lrs]


def wave(progress):
    return (1 + math.cos(math.pi * progress)) / 2


def sequence(o, **resume):
    s = lr_scheduler
    chain = s.ChainedScheduler([s.LambdaLR(o, Decay(0.9)), s.StepLR(o, 2, 0.5)])
    return s.SequentialLR(o, [s.ConstantLR(o, 0.1, 2), s.ExponentialLR(o, 0.5), chain], [2, 6], **resume)


def kind(name, *arguments, **settings):
    return lambda o, **resume: getattr(lr_scheduler, name)(o, *arguments, **settings, **resume)


# How to make each, and its factor at an epoch.
FACTORS = {
    "step": (kind("StepLR", 2, 0.5), lambda e: 0.5 ** (e // 2)),
    "fractional step": (kind("StepLR", 2.5, 0.5), lambda e: 0.5 ** (e // 2.5)),
    "multi-step": (kind("MultiStepLR", [3, 4], 0.3), lambda e: 0.3 ** ((e >= 3) + (e >= 4))),
    "exponential": (kind("ExponentialLR", 0.7), lambda e: 0.7**e),
    "constant": (kind("ConstantLR", 0.2, 3.5), lambda e: 0.2 if e < 3.5 else 1),
    "zero": (kind("ConstantLR", 0, 4), lambda e: e >= 4),
    "linear": (kind("LinearLR", 0.1, 1, 4.5), lambda e: 0.1 + 0.9 * min(e / 4.5, 1)),
    "cosine": (kind("CosineAnnealingLR", 5), lambda e: wave(e / 5)),
    "restarts": (kind("CosineAnnealingWarmRestarts", 4), lambda e: wave(e % 4 / 4)),
    "warm-up from 0": (kind("LambdaLR", lambda e: min(e / 3, 1)), lambda e: min(e / 3, 1)),
    "lambda": (kind("LambdaLR", lambda e: 1 / (2 + e)), lambda e: 1 / (2 + e)),
    "one cycle": (
        kind("OneCycleLR", 2, 12, None, None, 0.25, "linear", False, div_factor=2, final_div_factor=2),
        lambda e: np.interp(e, [0, 2, 11], [1, 2, 0.5]),
    ),
    "relative subclass": (Halving, lambda e: 0.5**e),
    "absolute subclass": (lambda o, **resume: Harmonic(o, 1, **resume), lambda e: 1 / (1 + e)),
    "sequential": (
        sequence,
        lambda e: 0.1 if e < 2 else 0.5 ** (e - 2) if e < 6 else 0.9 ** (e - 6) / 2 ** (e // 2 - 3),
    ),
}
ALONE_AND_PAIRED = [(name,) for name in FACTORS] + list(itertools.permutations(FACTORS, 2))


def sgd(lr=1.0):
    return mg.optim.SGD([mg.nn.Parameter(0.0)], lr=lr)


def rates_of(optimizer, schedulers, count):
    """The rate before each of `count` steps."""
    rates = []
    for _ in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        for each in schedulers:
            each.step(*[1.0] * isinstance(each, lr_scheduler.ReduceLROnPlateau))
    return rates


def made(names, optimizer, **resume):
    return [FACTORS[name][0](optimizer, **resume) for name in names]


def chained(names, optimizer, **resume):
    """One scheduler as it is, or a chain of several."""
    schedulers = made(names, optimizer, **resume)
    return schedulers if len(names) == 1 else [lr_scheduler.ChainedScheduler(schedulers)]


def assert_product(rates, names, first=0):
    expected = [math.prod(FACTORS[name][1](e) for name in names) for e in range(first, first + len(rates))]
    assert_allclose(rates, expected, rtol=1e-9, atol=1e-15, err_msg=f"{names} from epoch {first}")


def test_a_chain_multiplies_the_factors_of_its_schedulers():
    for names in [*ALONE_AND_PAIRED, *itertools.combinations(FACTORS, 3), *[(name, name) for name in FACTORS]]:
        schedulers = [lr_scheduler.ChainedScheduler(made(names, optimizer := sgd()))]
        assert_product(rates_of(optimizer, schedulers, 11), names)


def test_chains_nest():
    for names in itertools.permutations(["zero", "restarts", "relative subclass", "sequential"], 3):
        first, *others = made(names, optimizer := sgd())
        schedulers = [lr_scheduler.ChainedScheduler([first, lr_scheduler.ChainedScheduler(others)])]
        assert_product(rates_of(optimizer, schedulers, 11), names)


@pytest.mark.parametrize("stop", [1, 2, 4, 5, 6, 8])
@pytest.mark.parametrize("saved_early", [False, True], ids=["after the scheduler's step", "before it"])
@pytest.mark.sampled(3)
def test_last_epoch_gives_the_rates_of_the_unbroken_run(stop, saved_early):
    for names in ALONE_AND_PAIRED:
        rates_of(first := sgd(), chained(names, first), stop - saved_early)
        _unused = made(names, optimizer := sgd(7.0))
        optimizer.load_state_dict(first.state_dict())
        assert_product(rates_of(optimizer, chained(names, optimizer, last_epoch=stop - 1), 11 - stop), names, stop)


@pytest.mark.parametrize("stop", [0, 3, 5, 7])
@pytest.mark.sampled(3)
def test_chains_resume_exactly_from_state_dicts_and_copies(stop):
    for names in ALONE_AND_PAIRED:
        schedulers = chained(names, first := sgd())
        rates_of(first, schedulers, stop)
        saved, copies = [each.state_dict() for each in (first, *schedulers)], copy.deepcopy((first, schedulers))
        expected = rates_of(first, schedulers, 11 - stop)
        (optimizer := sgd()).load_state_dict(saved[0])
        [resumed] = chained(names, optimizer)
        resumed.load_state_dict(saved[1])
        assert rates_of(optimizer, [resumed], 11 - stop) == rates_of(*copies, 11 - stop) == expected, names

        saved[1].pop("_own_lrs", None)  # as in PyTorch's
        resumed.load_state_dict(saved[1])
        assert_product(rates_of(optimizer, [resumed], 11 - stop), names, stop)


@pytest.mark.parametrize(
    "names", [["step"], ["cosine"], ["sequential"], ["relative subclass"], ["linear", "relative subclass"]], ids=str
)
def test_last_epoch_keeps_a_rate_that_was_changed_by_hand(names):
    schedulers = chained(names, first := sgd())
    rates_of(first, schedulers, 4)
    first.param_groups[0]["lr"] *= 0.3
    (optimizer := sgd()).load_state_dict(first.state_dict())
    assert_allclose(rates_of(optimizer, chained(names, optimizer, last_epoch=3), 4), rates_of(first, schedulers, 4))


@pytest.mark.parametrize("other", ["exponential", "relative subclass"])
def test_a_chain_that_reads_the_rate_keeps_a_change_by_hand(other):
    schedulers = chained(["linear", other], optimizer := sgd())
    rates_of(optimizer, schedulers, 2)
    optimizer.param_groups[0]["lr"] *= 4
    assert_product(np.array(rates_of(optimizer, schedulers, 6)) / 4, ["linear", other], 2)


def test_schedulers_stepped_by_hand_give_pytorchs_rates():
    def rates(lib, first, second):
        optimizer = optimizer_of(lib)
        old, _unused, new = (schedulers_of(lib, name, optimizer) for name in (first, second, second))
        return [run(optimizer, schedulers, range(4)) for schedulers in (old, old + new, new)]

    for pair in itertools.permutations(["exponential", "linear", "cosine", "restarts", "lambda", "plateau"], 2):
        assert_allclose(rates(mg, *pair), rates(torch, *pair), rtol=1e-9, err_msg=str(pair))


def test_several_schedulers_stepped_by_hand_resume_with_last_epoch():
    for names in itertools.permutations(["step", "multi-step", "exponential", "linear", "relative subclass"], 2):
        for stop in range(1, 8):
            rates_of(optimizer := sgd(), made(names, optimizer), stop)
            assert_product(rates_of(optimizer, made(names, optimizer, last_epoch=stop - 1), 4), names, stop)


def test_a_users_scheduler_may_hold_another():
    class Halved(lr_scheduler.LRScheduler):
        def __init__(self, inner):
            self.inner = inner
            super().__init__(inner.optimizer)

        def get_lr(self):
            self.inner.step(self.last_epoch)
            return [rate / 2 for rate in self.inner.get_last_lr()]

    members = [Halved(*made(["restarts"], optimizer := sgd())), *made(["step"], optimizer)]
    rates = rates_of(optimizer, [lr_scheduler.ChainedScheduler(members)], 8)
    assert_product(2 * np.array(rates), ["restarts", "step"])


def test_a_factor_of_zero_gives_back_the_rate_that_it_found():
    rates_of(optimizer := sgd(), made(["step"], optimizer), 4)
    optimizer.param_groups[0]["lr"] *= 3
    schedulers = made(["zero"], optimizer)
    assert rates_of(optimizer, schedulers, 6) == [0, 0, 0, 0, 0.75, 0.75]


@pytest.mark.parametrize(("mode", "better"), [("min", -1), ("max", 1)])
@pytest.mark.parametrize("level", [-3, 3])
@pytest.mark.parametrize(("gain", "rate"), [(0, 0.25), (1e-5, 0.25), (-1e-5, 0.25), (1e-3, 1)])
def test_a_plateau_is_one_at_either_sign(mode, better, level, gain, rate):
    scheduler = lr_scheduler.ReduceLROnPlateau(sgd(), mode, factor=0.5, patience=2)
    for epoch in range(7):
        scheduler.step(level + better * gain * epoch)
    assert scheduler.get_last_lr() == [rate]


def test_a_jitted_step_follows_a_chain_from_zero():
    names = "zero", "restarts", "exponential"
    scheduler = lr_scheduler.ChainedScheduler(made(names, optimizer := sgd()))
    [p] = optimizer.param_groups[0]["params"]
    step = mg.jit(lambda: (optimizer.zero_grad(), (-p).backward(), optimizer.step()), strict=True)
    for _ in range(8):
        step(), scheduler.step()
    assert p.item() == pytest.approx(sum(wave(e % 4 / 4) * 0.7**e for e in range(4, 8)))
