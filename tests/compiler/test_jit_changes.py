"""What `jit` notices between calls, and what it need not compile again for."""

import argparse
import array
import collections
import functools
import sys
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from jit_checks import as_eager, assert_same, batch, compilations, eager, run, strict, training

import minigrad as mg
from minigrad import nn


class Shift(nn.Module):
    def forward(self, x):
        return x + 1 if self.training else x * 2


def reload_all(t):
    other = training()
    other.step(*batch(9))
    t.model.load_state_dict(other.model.state_dict()), t.opt.load_state_dict(other.opt.state_dict())


def add_layer(t):
    setattr(t.model, "4", layer := nn.Linear(3, 3))
    t.opt.add_param_group({"params": layer.parameters(), "lr": 0.2})


CHANGES = {
    "eval": lambda t: t.model.eval(),
    "load": reload_all,
    "replace a layer": lambda t: setattr(t.model, "0", nn.Linear(4, 5)),
    "add a layer": add_layer,
    "replace a parameter": lambda t: setattr(t.model[0], "bias", nn.Parameter(mg.ones(5))),
    "remove a parameter": lambda t: setattr(t.model[0], "bias", None),
    "write a parameter": mg.no_grad()(lambda t: t.model[0].bias.__setitem__(0, 3.0)),
    "freeze": lambda t: t.model[0].requires_grad_(False),
    "hook": lambda t: t.model[2].weight.register_hook(lambda grad: -grad),
    "maximize": lambda t: t.opt.param_groups[0].update(maximize=True),
    "clear the state": lambda t: t.opt.state.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_or_optimizer(change):
    def program(jit):
        t = training()
        setattr(t.model, "3", Shift())
        step = jit(t.step)
        for seed in range(7):
            if seed == 4:
                CHANGES[change](t)
            yield step(*batch(seed))
        yield t.state()

    assert_same(run(program, strict), run(program, eager))


@as_eager
def test_modes_that_the_functions_set_themselves(jit):
    model = Shift()
    train, evaluate = jit(lambda x: model.train()(x)), jit(lambda x: model.eval()(x))
    for f in [train, train, evaluate, evaluate] * 3:
        yield f(mg.arange(3.0)), model.training


@as_eager
def test_the_type_of_a_weight_that_no_op_reads(jit):
    layer = nn.Linear(1, 1)
    f = jit(lambda x: x.astype(layer.weight.dtype))
    for dtype in ("float32", "float32", "float64", "float32"):
        layer.astype(dtype)
        yield f(mg.arange(2))


@as_eager
def test_a_tensor_that_the_function_puts_in_a_cache(jit):
    total = functools.cache(lambda size: mg.zeros(size))

    @jit
    def add(x):
        total(len(x))[...] += x

    for size in (1, 2, 1, 2, 1):
        add(mg.ones(size))
    yield total(1), total(2)


@as_eager
def test_grad_mode(jit):
    f = jit(nn.Linear(4, 2))
    for mode in (mg.enable_grad, mg.no_grad, mg.enable_grad, mg.no_grad):
        with mode():
            result = f(batch(0)[0])
        yield result


@as_eager
def test_requires_grad_of_a_tensor_that_no_op_reads(jit):
    params = [mg.ones(2, requires_grad=True), mg.ones(3)]
    penalty = jit(lambda: sum(p.sum() for p in params if p.requires_grad))
    for flag in (False, True, False):
        params[1].requires_grad = flag
        yield penalty()


@pytest.mark.parametrize("is_argument", [False, True])
def test_what_a_hook_reads(is_argument):
    w, gain = mg.ones(1, requires_grad=True), 1
    handle = w.register_hook(lambda grad: grad * gain)
    f = strict(lambda x: mg.gradients(x.sum(), x)[0])
    f = functools.partial(f, w) if is_argument else strict(lambda: mg.gradients(w.sum(), w)[0])
    assert f().item() == 1
    gain = 3
    assert f().item() == 3
    handle.remove()
    assert f().item() == 1


GAIN = 1


def gain():
    return GAIN


@dataclass(slots=True)
class Slotted:
    value: int = 1


def holding(holder, read):
    return lambda: read(holder), functools.partial(setattr, holder, "value")


def item(container, key="value"):
    return lambda: container[key], functools.partial(container.__setitem__, key)


def a_global(patch):
    return lambda: gain(), lambda value: patch.setitem(globals(), "GAIN", value)


def a_function(patch):
    return lambda: gain(), lambda value: patch.setitem(globals(), "gain", lambda: value)


def reloaded_code(patch):
    return lambda: gain(), lambda value: patch.setattr(gain, "__code__", eval(f"lambda: {value}").__code__)


def a_closure(patch):
    value = 1

    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


def a_property(patch):
    class Holder:
        value = 1
        doubled = property(lambda self: 2 * self.value)

    return holding(Holder(), lambda holder: holder.doubled / 2)


def a_new_class_attribute(patch):
    class Base:
        value = 1

    class Derived(Base):
        pass

    instance = Derived()
    return lambda: instance.value, functools.partial(setattr, Derived, "value")


def a_local_import(patch):
    module = types.ModuleType("users_settings")
    module.__file__, module.value = __file__, 1
    patch.setitem(sys.modules, module.__name__, module)

    def read():
        import users_settings

        return users_settings.value

    return read, functools.partial(setattr, module, "value")


def an_attribute_of_a_parameter(patch):
    param = nn.Parameter([1.0])
    param.value = 1
    return holding(param, lambda holder: holder.value)


def a_read_only_mapping(patch):
    view = types.MappingProxyType(settings := {"value": 1})
    return lambda: view["value"], item(settings)[1]


def a_new_key_of_a_group(patch):
    opt = mg.optim.SGD([mg.ones(1, requires_grad=True)])
    return lambda: opt.param_groups[0].get("value", 1), item(opt.param_groups[0])[1]


def behind_a_librarys_closure(patch):
    library = {"__name__": "library"}
    exec(compile("def twice(f): return lambda: f()", functools.__file__, "exec"), library)
    read, write = a_closure(patch)
    return library["twice"](read), write


def a_constructor(patch):
    class Holder:
        def __init__(self):
            self.value = GAIN

    return lambda: Holder().value, a_global(patch)[1]


def a_constructor_behind_a_classmethod(patch):
    class Holder:
        def __init__(self):
            self.value = GAIN

        @classmethod
        def another(cls):
            return cls()

    holder = Holder()
    return lambda: holder.another().value, a_global(patch)[1]


def a_method_by_a_computed_name(patch):
    class Losses:
        def plain_loss(self):
            return GAIN

    losses, kind = Losses(), "plain"
    return lambda: getattr(losses, f"{kind}_loss")(), a_global(patch)[1]


def a_module_by_a_computed_name(patch):
    module = types.ModuleType("settings")
    module.__file__, module.value = __file__, 1
    return holding(module, lambda holder: getattr(holder, "VALUE".lower()))


def an_unpacked_group(patch):
    opt = mg.optim.SGD([mg.ones(1, requires_grad=True)], 1)
    return lambda: (lambda lr, **_: lr)(**opt.param_groups[0]), item(opt.param_groups[0], "lr")[1]


def a_class_by_a_computed_name(patch):
    return holding(type("Settings", (), {"value": 1}), lambda holder: getattr(holder, "VALUE".lower()))


def a_comparison_of_dataclasses(patch):
    given, one, two = map(Slotted, (1, 1, 2))
    return lambda: 1 if given == one else 2 if given == two else 5, functools.partial(setattr, given, "value")


def a_pattern(patch):
    def read(holder):
        match holder:
            case argparse.Namespace(value=found):
                return found

    return holding(argparse.Namespace(value=1), read)


def a_weak_reference(patch):
    reference = weakref.ref(holder := argparse.Namespace(value=1))
    return lambda: reference().value, functools.partial(setattr, holder, "value")


def the_values_of_a_dict(patch):
    values = (settings := {"value": 1}).values()
    return lambda: sum(values), item(settings)[1]


def a_setting_by_a_variable(patch):
    opt, key = mg.optim.SGD([mg.ones(1, requires_grad=True)], 1), "lr"
    return lambda: opt.param_groups[0][key], item(opt.param_groups[0], "lr")[1]


def a_dataset(patch):
    dataset = mg.data.TensorDataset(mg.ones(1))
    return lambda: dataset[0][0], lambda value: setattr(dataset, "tensors", (mg.full(1, value),))


ROUTES = {
    f.__name__: f
    for f in (
        *(a_global, a_function, reloaded_code, a_closure, a_property, a_new_class_attribute, a_local_import),
        *(an_attribute_of_a_parameter, a_read_only_mapping, a_new_key_of_a_group, behind_a_librarys_closure),
        *(a_constructor, a_class_by_a_computed_name, a_comparison_of_dataclasses, a_pattern, a_weak_reference),
        *(the_values_of_a_dict, a_setting_by_a_variable, a_dataset, an_unpacked_group),
        *(a_constructor_behind_a_classmethod, a_method_by_a_computed_name, a_module_by_a_computed_name),
    )
} | {
    "namespace": lambda _: holding(argparse.Namespace(value=1), lambda holder: holder.value),
    "slots": lambda _: holding(Slotted(), lambda holder: holder.value),
    "computed name": lambda _: holding(argparse.Namespace(value=1), lambda holder: getattr(holder, "VALUE".lower())),
    "variable name": lambda _: holding(argparse.Namespace(value=1), lambda o, n="value": getattr(o, n, "other")),
    "dict": lambda _: item({"value": 1}),
    "UserDict": lambda _: item(collections.UserDict(value=1)),
    "ChainMap": lambda _: item(collections.ChainMap({}, {"value": 1})),
    "list": lambda _: item([0, 1], 1),
    "long list": lambda _: item([1] * 100, 70),
    "array": lambda _: item(np.ones(5000), 2500),
    "array.array": lambda _: item(array.array("f", [0, 1]), 1),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_plain_value_that_the_function_reaches(route, monkeypatch):
    read, write = ROUTES[route](monkeypatch)
    f = strict(lambda x: x * read())
    assert [f(mg.ones(())).item() for _ in range(2)] == [1, 1] and compilations(f) == 1
    for value in (2, 5):
        write(value)
        assert f(mg.ones(())).item() == value


@pytest.mark.parametrize(("optimizer", "settings"), [(mg.optim.Adam, {}), (mg.optim.SGD, {"momentum": 0.5})])
def test_optimizer_settings_and_loaded_weights_need_no_new_trace(optimizer, settings):
    def program(jit):
        t = training(optimizer, **settings)
        step, weights = jit(t.step), t.model.state_dict()
        for seed in range(6):
            t.opt.param_groups[0].update(lr=0.1 / (1 + seed), weight_decay=0.1 * (seed % 2))
            if seed == 4:
                t.model.load_state_dict(weights)
            yield step(*batch(seed)), t.state()
        assert jit is eager or compilations(step) == 1

    assert_same(run(program, strict), run(program, eager))


def test_what_a_trainer_keeps_beside_its_step_needs_no_new_trace():
    @dataclass
    class Progress:
        weight: float = 1
        epoch: int = 0

    class Trainer:
        def __init__(self, config):
            self.w = nn.Parameter(np.random.default_rng(0).normal(size=3))
            self.opt = mg.optim.SGD([self.w], config["lr"])
            self.step, self.history, self.progress, self.batches = 0, [], Progress(), iter(range(4))

        @strict
        def fit(self):
            self.opt.zero_grad()
            (self.w.sum() * self.progress.weight * getattr(self, "gain", 1)).backward()
            self.opt.step()

    trainer = Trainer({"lr": 1.0})
    expected = trainer.w.detach() - 1.875
    for _ in trainer.batches:
        trainer.step += 1
        trainer.history.append(trainer.fit())
        trainer.opt.param_groups[0]["lr"] /= 2
        trainer.progress.epoch += 1
    assert compilations(Trainer.fit) == 1 and mg.allclose(trainer.w, expected)


def test_the_closure_of_lbfgs_is_compiled_once():
    opt = mg.optim.LBFGS([w := mg.zeros(2, requires_grad=True)])

    @strict
    def closure():
        opt.zero_grad()
        (loss := ((w - 2) ** 2).sum()).backward()
        return loss

    opt.step(closure)
    assert compilations(closure) == 1 and w.tolist() == pytest.approx([2, 2])


@as_eager
def test_momentum_switched_on_and_off(jit):
    t = training(mg.optim.SGD)
    step = jit(t.step)
    for seed, momentum in enumerate([0, 0, 0.9, 0.9, 0.5, 0, 0.9]):
        t.opt.param_groups[0]["momentum"] = momentum
        yield step(*batch(seed)), t.state()


@pytest.mark.native
def test_explain():
    settings = {"k": 2}
    f = strict(lambda x: mg.cumprod(mg.exp(x) * settings["k"]) + 1)
    assert "not been called" in f.explain()
    f(mg.ones(3))
    assert all(part in f.explain() for part in ("whole", "2 regions", "exp multiply", "NumPy (3,): "))
    settings["k"] = 3
    f(mg.ones(3))
    first, *_, last = f.explain().splitlines()
    assert "deferred" in first and "settings['k'] changed" in first and last == "compiled 2 times"
    f(mg.ones(4)), f(mg.ones(5)), f(mg.ones(6))
    assert "runs eagerly" in f.explain() and "would not pay" in f.explain()
