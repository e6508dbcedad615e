"""The promises of `jit`, with the whole training library in one step."""

import contextlib
import io
from types import SimpleNamespace

import numpy as np
import pytest
from jit_checks import as_eager, assert_identical, assert_same, batch, compilations, eager, run, strict, training

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

schedulers = mg.optim.lr_scheduler


def trainer(jit, optimizer=mg.optim.AdamW, *, mixed=False, scale=2.0**8):
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.GELU(), nn.Dropout(0.3), nn.Linear(5, 3))
    opt, scaler = optimizer(model.parameters(), lr=0.02), mg.optim.GradScaler(init_scale=scale, enabled=mixed)
    scheduler = schedulers.CosineAnnealingLR(opt, 20)

    @jit
    def compiled(x, y):
        model.train()
        opt.zero_grad()
        with mg.autocast(mg.float16) if mixed else contextlib.nullcontext():
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        return loss.detach()

    def step(seed):
        loss = compiled(*batch(seed))
        scheduler.step()
        return loss

    parts = {"model": model, "opt": opt, "scaler": scaler, "scheduler": scheduler}
    return SimpleNamespace(
        **parts, compiled=compiled, step=step, state=lambda: {name: part.state_dict() for name, part in parts.items()}
    )


CASES = [("AdamW", False), ("SGD", True)]
CASES += [pytest.param(name, True, marks=pytest.mark.large) for name in ("Adam", "Adagrad", "RMSprop")]


@pytest.mark.parametrize(("optimizer", "mixed"), CASES)
def test_a_run_that_is_resumed_from_a_file(optimizer, mixed):
    """The unbroken run has just been evaluated, so its next step has a flag to set; the resumed one has not."""
    first = trainer(strict, getattr(mg.optim, optimizer), mixed=mixed)
    for seed in range(3):
        first.step(seed)
    first.model.eval()
    mg.save([first.state(), mg.random.get_state()], file := io.BytesIO())
    unbroken = [first.step(seed) for seed in range(3, 7)], first.state()

    second = trainer(strict, getattr(mg.optim, optimizer), mixed=mixed)
    states, position = mg.load(io.BytesIO(file.getvalue()))
    for name, state in states.items():
        getattr(second, name).load_state_dict(state)
    mg.random.set_state(position)
    assert_identical(([second.step(seed) for seed in range(3, 7)], second.state()), unbroken)
    assert compilations(second.compiled) == 1


def test_a_scaler_whose_first_steps_overflow():
    def program(jit):
        t = trainer(jit, mixed=True, scale=2.0**22)
        for seed in range(12):
            yield t.step(seed), t.scaler.get_scale()
        assert t.opt.state and t.scaler.get_scale() < 2**20
        assert jit is eager or "runs as" in t.compiled.explain()

    assert_same(run(program, strict), run(program, eager), 1e-2, 1e-2)


def test_changes_between_steps():
    def program(jit):
        t, gain = trainer(jit), SimpleNamespace(value=2.0)
        predict = jit(t.model)

        def both():
            x = batch(9)[0]
            return t.step(0), t.step(1), predict(x), t.model.eval() and predict(x), t.model.state_dict()

        yield both()
        handle = t.model[2].register_forward_hook(lambda module, inputs, output: output * gain.value)
        yield both()
        gain.value = -1.0
        yield both()
        handle.remove()
        t.model[3].p, t.model[1].momentum = 0.6, 0.5
        yield both()
        with mg.autocast(mg.bfloat16):
            yield predict(batch(9)[0]).dtype
        t.model.astype("float64")
        yield predict(batch(9)[0])

    assert_same(run(program, strict), run(program, eager), 1e-3, 1e-4)


@as_eager
def test_a_step_that_changes_the_type_of_its_state(jit):
    t = training()
    step = jit(t.step)
    for seed in range(6):
        t.model.astype("float32" if seed < 3 else "float64")
        yield step(*batch(seed)), t.state()


def test_flags_that_the_function_sets_are_compiled():
    own, total = SimpleNamespace(is_odd=False, is_ready=False), mg.zeros(())

    @strict
    def f():
        own.is_odd = not own.is_odd
        if not own.is_ready:
            own.is_ready, total[...] = True, 100
        total[...] += 1 if own.is_odd else 10

    assert [(f(), total.item(), own.is_odd)[1:] for _ in range(5)][-2:] == [(122, False), (123, True)]
    assert compilations(f) == 1


def test_a_scheduler_inside_the_step():
    def program(jit):
        t = trainer(eager)
        step = jit(lambda: t.step(0))
        for _ in range(4):
            yield step(), t.opt.param_groups[0]["lr"]

    assert_same(run(program, strict), run(program, eager))


def test_a_size_that_keeps_changing_with_the_data():
    calls = mg.tensor(0)

    def count(x):
        calls[...] += 1
        return mg.cond_take(x > 0, x)[0].size

    f, inputs = mg.jit(count), [mg.tensor(np.arange(20) < n) for n in range(20)]
    assert [f(inputs[n]) for n in (3, 5, 3, 0, 5)] == [3, 5, 3, 0, 5]
    assert [f(x) for x in inputs] == list(range(20))
    assert compilations(f) == 3 and calls.item() == 25
