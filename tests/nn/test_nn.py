"""Modules and layers, against PyTorch."""

import copy
import dataclasses
import pickle
import pickletools
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
from jit_checks import eager, strict
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch
from scipy import stats
from stand_in import StandIn

import minigrad as mg
from minigrad import nn


def tangled(lib):
    """A model with nesting, shared members and buffers, in either library."""
    model = lib.nn.Module()
    model.body = lib.nn.Sequential(lib.nn.Linear(3, 4), lib.nn.ReLU(), lib.nn.Linear(4, 4, bias=False))
    model.scale = lib.nn.Parameter(lib.ones(4))
    model.register_buffer("count", lib.zeros((), dtype=lib.int64))
    model.register_buffer("cache", lib.zeros(2), persistent=False)
    model.register_buffer("absent", None)
    model.plain = lib.ones(1)
    model.again = model.body[0]
    model.head = lib.nn.Linear(4, 4)
    model.head.weight = model.body[2].weight
    return model


def values(model):
    return {key: tensor.tolist() for key, tensor in model.state_dict().items()}


@pytest.mark.parametrize("kind", ["parameters", "buffers", "modules", "children"])
def test_names_and_order_are_pytorchs(kind):
    model = tangled(mg)
    names, members = zip(*getattr(model, f"named_{kind}")())
    assert list(names) == [name for name, _ in getattr(tangled(torch), f"named_{kind}")()]
    assert list(map(id, getattr(model, kind)())) == list(map(id, members))


def test_repr_is_pytorchs():
    assert repr(tangled(mg)) == repr(tangled(torch))


def test_apply_visits_in_pytorchs_order():
    ours, theirs = [], []
    tangled(mg).apply(lambda module: ours.append(repr(module)))
    tangled(torch).apply(lambda module: theirs.append(repr(module)))
    assert ours == theirs


def test_train_and_eval_reach_every_module_of_this_model_alone():
    model, other = tangled(mg), tangled(mg)
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in other.modules())
    assert all(module.training for module in model.train().modules())
    with pytest.raises(ValueError, match="True or False"):
        model.train("eval")


def test_members_can_be_replaced_and_removed():
    model = tangled(mg)
    model.scale = replacement = nn.Parameter([2.0])
    model.count = mg.tensor(7)
    model.head = model.again = None
    del model.body
    assert values(model) == {"scale": [2.0], "count": 7}
    assert next(model.parameters()) is replacement


@pytest.mark.parametrize(("name", "value"), [("scale", mg.ones(4)), ("head", mg.relu), ("count", np.zeros(()))])
def test_a_member_cannot_drop_out_silently(name, value):
    model = tangled(mg)
    before = values(model)
    with pytest.raises(TypeError, match=name):
        setattr(model, name, value)
    assert values(model) == before


@pytest.mark.parametrize("name", ["", "a.b", "scale", "train"])
def test_bad_names_are_refused(name):
    with pytest.raises(KeyError, match="cannot be named"):
        tangled(mg).register_buffer(name, mg.ones(1))
    with pytest.raises(KeyError, match="cannot be named"):
        nn.Sequential({name.replace("scale", "training"): nn.ReLU()})


def test_a_refused_buffer_is_not_registered():
    model = nn.Module()
    with pytest.raises(TypeError, match="Tensor or None"):
        model.register_buffer("mean", [1.0])
    model.mean = mg.ones(1)
    assert not model.state_dict()


def test_a_module_without_forward_says_so():
    with pytest.raises(NotImplementedError, match="Module defines no forward"):
        nn.Module()(mg.ones(1))


def test_freezing_and_zero_grad():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model[0].requires_grad_(False)
    model(mg.ones(2)).backward()
    assert [p.grad is None for p in model.parameters()] == [True, True, False, False]
    model.zero_grad(set_to_none=False)
    assert model[0].bias.grad is None
    assert model[1].bias.grad.tolist() == [0]
    model.zero_grad()
    assert model[1].bias.grad is None


def test_state_dicts_pass_to_and_from_pytorch():
    ours, theirs = tangled(mg), tangled(torch)
    parameters = list(map(id, ours.parameters()))
    assert ours.load_state_dict(theirs.state_dict()) == ([], [])
    assert list(values(ours).items()) == list(values(theirs).items())
    assert list(map(id, ours.parameters())) == parameters
    assert all(p.is_leaf and p.requires_grad for p in ours.parameters())

    ours = tangled(mg)
    theirs.load_state_dict({key: torch.tensor(value.numpy()) for key, value in ours.state_dict().items()})
    assert values(theirs) == values(ours)


def test_a_state_dict_is_a_snapshot():
    model = tangled(mg)
    state, before = model.state_dict(), values(model)
    with mg.no_grad():
        model.scale[0] = 5
        model.count += 1
    assert {key: tensor.tolist() for key, tensor in state.items()} == before
    assert not any(tensor.requires_grad for tensor in state.values())
    with pytest.raises(TypeError, match="snapshot"):
        state["scale"][0] = 1
    with pytest.raises(TypeError, match="snapshot"):
        state["scale"] *= 2


def test_loading_copies_and_keeps_the_models_types():
    layer = nn.Linear(1, 1, dtype=mg.float64)
    weight = np.ones((1, 1))
    layer.load_state_dict({"weight": weight, "bias": np.ones(1, np.float16)})
    weight[...] = 9
    with mg.no_grad():
        layer.bias[0] = 2
    assert (layer.weight.item(), layer.bias.dtype) == (1, np.float64)
    layer.load_state_dict({"weight": [[0.1]], "bias": [0.2]})
    assert values(layer) == {"weight": [[0.1]], "bias": [0.2]}


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda state: state.pop("head.bias"), ValueError, "missing keys.*head.bias"),
        (lambda state: state.update(extra=mg.ones(1)), ValueError, "unexpected keys.*extra"),
        (lambda state: state.update({"head.bias": mg.ones(1)}), ValueError, r"head.bias.*\(1,\), not \(4,\)"),
        (lambda state: state.update(count=mg.tensor(0.5)), ValueError, "count.*float32, not int64"),
        (lambda state: state.update({"head.bias": "text"}), ValueError, "head.bias.*text"),
        (lambda state: state.update(scale=[1.0], count="a", extra=1), ValueError, "extra.*scale.*count"),
    ],
)
def test_a_failed_load_changes_nothing(damage, error, message):
    model, state = tangled(mg), tangled(mg).state_dict()
    before = values(model)
    damage(state)
    with pytest.raises(error, match=message):
        model.load_state_dict(state)
    assert values(model) == before


@pytest.mark.parametrize(("own", "given"), [(StandIn, np.asarray), (np.asarray, StandIn)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("stand_in_cupy")
def test_loaded_values_go_to_the_device_of_the_model(own, given, dtype):
    model = nn.ParameterList([mg.tensor(own(np.zeros(2, np.float32)))])
    model.load_state_dict({"0": mg.tensor(given(np.ones(2, dtype)))})
    assert (model[0] + mg.tensor(own(np.ones(2)))).tolist() == [2, 2]


@pytest.mark.parametrize(
    "fill",
    [
        lambda layer, w: layer.load_state_dict({"weight": w.T}),
        lambda layer, w: setattr(layer, "weight", nn.Parameter(w.T)),
        lambda layer, w: mg.no_grad()(layer.weight.__setitem__)(..., w.T),
        lambda layer, w: nn.init.constant_(layer.weight, 2),
    ],
    ids=["load", "new", "write", "init"],
)
def test_a_parameter_is_in_c_order(fill):
    """Else `jit` would copy it on every call."""
    layer = nn.Linear(300, 200, bias=False)
    fill(layer, mg.tensor(np.full((300, 200), 2, np.float32)))
    assert layer.weight.numpy().flags.c_contiguous
    assert_array_equal(layer.weight.numpy(), 2)


def test_an_average_of_state_dicts_loads():
    norm = nn.BatchNorm1d(1)
    norm.load_state_dict({key: (x + x + 2) / 2 for key, x in norm.state_dict().items()})
    assert (norm.num_batches_tracked.item(), norm.num_batches_tracked.dtype, norm.weight.item()) == (1, np.int64, 2)


def test_a_layers_own_way_to_save_is_followed_or_refused():
    class Brief(nn.Linear):
        def state_dict(self, **options):
            return {key: x for key, x in super().state_dict(**options).items() if key.endswith("bias")}

    class Extra(nn.Module):
        def get_extra_state(self): ...

    assert list(nn.Sequential(Brief(1, 1)).state_dict()) == ["0.bias"]
    with pytest.raises(NotImplementedError, match=r"Extra\.get_extra_state"):
        nn.Sequential(Extra()).state_dict()


@pytest.mark.parametrize(
    "make", [nn.Linear, nn.LayerNorm, nn.GroupNorm, lambda *sizes, bias: nn.Conv1d(*sizes, 1, bias=bias)]
)
def test_a_missing_bias_can_become_nothing_but_a_parameter(make):
    layer = make(1, 1, bias=False)
    with pytest.raises(TypeError, match="drop out of training"):
        layer.bias = mg.ones(1, requires_grad=True)
    layer.register_parameter("bias", nn.Parameter([1.0]))
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("wrap", [eager, strict])
def test_a_tied_weight_with_two_values_is_refused(wrap):
    model, state = tangled(mg), tangled(mg).state_dict()
    load = wrap(lambda state: model.load_state_dict(state, strict=False) and None)
    weight = mg.tensor([[np.nan, 1, 2, 3]] * 4)
    load(state | {"head.weight": weight, "body.2.weight": weight + 0})
    with pytest.raises(ValueError, match=r"tied to 'body\.2\.weight', but has another value"):
        load(state | {"head.weight": weight, "body.2.weight": weight + 1, "scale": mg.zeros(4)})
    assert_array_equal(model.head.weight.numpy(), weight.numpy())
    assert model.scale.tolist() == [1] * 4


@pytest.mark.parametrize("left_out", [["head.weight"], ["body.2.weight"], ["again.weight", "body.0.bias"]])
def test_a_tied_weight_needs_only_one_name(left_out):
    model, source = tangled(mg), tangled(mg)
    state = {key: x for key, x in source.state_dict().items() if key not in left_out}
    assert model.load_state_dict(state) == ([], [])
    assert values(model) == values(source)
    with pytest.raises(ValueError, match=r"missing keys \['body.2.weight', 'head.weight'\]"):
        model.load_state_dict({key: x for key, x in state.items() if key not in ("head.weight", "body.2.weight")})


@pytest.mark.parametrize(("count", "expected"), [(None, 0), (np.array([7]), 7), (torch.tensor([7.0]), 7)])
def test_the_count_of_batch_norm_may_be_missing_or_a_vector(count, expected):
    model = nn.Sequential(nn.BatchNorm1d(1))
    state = {f"0.{name}": [3.0] for name in ("weight", "bias", "running_mean", "running_var")}
    model.load_state_dict(state if count is None else state | {"0.num_batches_tracked": count})
    assert values(model) == state | {"0.num_batches_tracked": expected}


def test_a_tied_buffer_of_a_low_bit_type_loads():
    model = nn.Module()
    model.register_buffer("a", mg.full(2, 3.0).astype(mg.intb2))
    model.register_buffer("b", model.a)
    model.load_state_dict({key: mg.ones(2).astype(mg.intb2) for key in "ab"})
    assert model.b.astype(mg.float32).tolist() == [1, 1]


def test_an_integer_that_a_buffer_cannot_hold_is_refused():
    model = nn.Module()
    model.register_buffer("small", mg.zeros(1, mg.uint8))
    model.load_state_dict({"small": np.array([255])})
    for value in 256, -1:
        with pytest.raises(ValueError, match=f"holds {value}, which uint8 cannot"):
            model.load_state_dict({"small": np.array([value])})


def holding(blocks):
    module = nn.Linear(1, 1)
    module.blocks = blocks
    return module


@pytest.mark.parametrize("make", [lambda: nn.Sequential(nn.Linear(1, 1)), lambda: nn.Parameter([1.0])])
@pytest.mark.parametrize(
    "hold",
    [
        lambda x: [x],
        lambda x: (1, x),
        lambda x: {x},
        lambda x: defaultdict(list, a=[deque([x])]),
        lambda x: [*[(0, "a")] * 20_000, (1, x), *range(20_000)],
    ],
)
def test_a_member_in_a_plain_container_is_refused_unless_frozen(make, hold):
    model = nn.Sequential(holding(hold(item := make())))
    for call in model.parameters, model.state_dict, lambda: model.load_state_dict({}), strict(model.zero_grad):
        with pytest.raises(TypeError, match=r"0\.blocks\[.*plain container.*ModuleList"):
            call()
    item.requires_grad_(False)
    assert list(model.state_dict()) == list(dict(model.named_parameters())) == ["0.weight", "0.bias"]


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_plain_list_may_refer_to_members_of_the_model(clone):
    model = nn.Sequential(nn.Linear(1, 1), nn.Sequential(holding([])))
    model[1][0].blocks += [model[0], model[0].bias, model, model[1][0].blocks]
    model = clone(model)
    assert (len(list(model.parameters())), len(model.state_dict())) == (4, 4)
    assert (len(list(model[1][0].parameters())), len(model[1].state_dict())) == (2, 2)
    with pytest.raises(TypeError, match="plain container"):
        holding(list(model)).parameters()  # those are members of another model


Record = dataclasses.make_dataclass("Record", ["item"], slots=True)


@pytest.mark.parametrize("make", [lambda: nn.Linear(1, 1), lambda: nn.BatchNorm1d(1, affine=False)])
@pytest.mark.parametrize(
    "hold",
    [
        Record,
        lambda x: [x],
        lambda x: SimpleNamespace(a=[x], size=1),
        lambda x: UserDict(a=x),
        lambda x: UserList([*map(Record, range(50)), Record(x)]),
    ],
)
def test_records_and_modules_of_buffers_are_refused_too(make, hold):
    model = holding(hold(item := make()))
    for call in model.parameters, model.state_dict, strict(model.zero_grad):
        with pytest.raises(TypeError, match=r"blocks.*plain container"):
            call()
    model.item = item
    assert len(model.state_dict()) == 2 + len(item.state_dict())


def test_a_module_may_refer_to_what_has_models_of_its_own():
    class Trainer:
        other = nn.Linear(1, 1)

    model, other = nn.Sequential(holding(None)), Trainer.other
    optimizer = mg.optim.SGD(other.parameters(), lr=1)
    teacher = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, affine=False)).requires_grad_(False)
    trainers = Trainer(), Record([model, other]), SimpleNamespace(model=other, optimizer=optimizer)
    for model[0].blocks in *trainers, optimizer, Record(nn.ReLU()), Record(teacher), Record:
        assert len(list(model.parameters())) == len(model.state_dict()) == 2


def test_a_big_list_of_data_is_read_only_where_it_has_grown():
    reads = []

    class Row(list):
        def __iter__(self):
            reads.append(self)
            return super().__iter__()

    model = holding({"rows": [Row(range(200)) for _ in range(100)]})
    model.zero_grad()
    model.blocks["rows"].append(Row())
    model.zero_grad()
    model.zero_grad()
    assert len(reads) == 101
    model.blocks["rows"].append(nn.Linear(1, 1))
    with pytest.raises(TypeError, match=r"blocks\['rows'\]\[101\]"):
        model.zero_grad()


def test_eval_reaches_dropout_in_a_plain_list_but_not_a_frozen_teacher():
    model = holding([nn.Dropout(), nn.Linear(1, 1).requires_grad_(False)]).eval()
    assert [each.training for each in model.blocks] == [False, True]
    assert model.train().blocks[0].training


def test_a_lenient_load_reports_the_keys():
    layer = nn.Linear(1, 1)
    keys = layer.load_state_dict({"bias": [3.0], "extra": [1.0]}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys, layer.bias.item()) == (["weight"], ["extra"], 3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_clone_is_equal_and_independent_and_keeps_ties(clone):
    model = tangled(mg).eval()
    model.scale.requires_grad = False
    twin = clone(model)
    assert values(twin) == values(model)
    assert twin.head.weight is twin.body[2].weight
    assert not twin.training
    assert [p.requires_grad for p in twin.parameters()] == [p.requires_grad for p in model.parameters()]
    twin.head(mg.ones(4)).sum().backward()
    twin.scale[0] = 5
    assert twin.head.bias.grad.tolist() == [1] * 4
    assert model.head.bias.grad is None
    assert model.scale.tolist() == [1] * 4


def test_pickles_name_public_paths_only():
    model = tangled(mg)
    model.block, model.squash = nn.TransformerEncoderLayer(2, 1, 2, activation="gelu"), (mg.tanh, nn.functional.softmax)
    data = pickle.dumps([model, model.state_dict(), mg.optim.Adam(model.parameters()), mg.random.default_rng(0)])
    paths = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and text.startswith("minigrad")}
    assert paths == {"minigrad", "minigrad.nn", "minigrad.nn.functional", "minigrad.optim", "minigrad.random"}


@pytest.mark.parametrize("shape", [(3,), (5, 3), (2, 5, 3), (0, 3)])
@pytest.mark.parametrize("bias", [True, False])
def test_values_and_gradients_are_pytorchs(shape, bias):
    ours, theirs = (
        lib.Sequential(lib.Linear(3, 7, bias), lib.ReLU(), lib.Linear(7, 2, bias)) for lib in (nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    data = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    results = []
    for lib, model in ((mg, ours), (torch, theirs)):
        x = lib.tensor(data, requires_grad=True)
        y = model(x)
        (y * y).sum().backward()
        results.append([y.detach(), x.grad, *[p.grad for p in model.parameters()]])
    for got, expected in zip(*results, strict=True):
        assert_allclose(got.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(), (1,), (1, 4), (5, 1), (5, 4)])
def test_the_bias_of_linear_broadcasts(shape):
    theirs = [torch.randn(size, requires_grad=True) for size in ((5, 3), (4, 3), shape)]
    ours = [mg.tensor(x.detach().numpy(), requires_grad=True) for x in theirs]
    for lib, inputs in (mg, ours), (torch, theirs):
        (lib.nn.functional.linear(*inputs) ** 2).sum().backward()
    for got, expected in zip(ours, theirs):
        assert_allclose(got.grad.numpy(), expected.grad.numpy(), rtol=1e-4, atol=1e-4, strict=True)


def test_linear_starts_uniform_and_follows_the_seed():
    mg.random.seed(0)
    layer = nn.Linear(16, 500)
    for parameter in layer.parameters():
        assert stats.kstest(parameter.numpy().ravel(), stats.uniform(-0.25, 0.5).cdf).pvalue > 1e-3
    mg.random.seed(0)
    assert_array_equal(nn.Linear(16, 500).weight.numpy(), layer.weight.numpy())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear(-1, 2), ValueError, "Linear.*negative"),
        (lambda: nn.Linear(2.5, 2), TypeError, "Linear.*2.5"),
        (lambda: nn.Linear(2, 2, dtype=mg.int32), TypeError, "int32"),
        (lambda: nn.Linear(3, 2)(mg.ones((5, 4))), ValueError, r"\(5, 4\).*\(2, 3\)"),
        (lambda: nn.functional.linear([1.0], [[1.0]], [[1.0], [2.0]]), ValueError, r"bias.*\(2, 1\).*\(1,\)"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "modules, not a list"),
        (lambda: nn.Sequential(nn.ReLU())[1], IndexError, "index 1.*1 module"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_sequential_is_indexed_and_extended_like_pytorchs():
    def edited(lib):
        relu = lib.ReLU()
        model = lib.Sequential(OrderedDict(first=lib.Linear(1, 2), act=relu, last=lib.Linear(2, 3), again=relu))
        model[-2] = lib.Linear(2, 4)
        model.append(lib.Linear(4, 5))
        return len(model), repr(list(model)), repr(model[1:]), repr(model[2])

    assert edited(nn) == edited(torch.nn)


def test_appending_to_a_slice_overwrites_nothing():
    first, second, third = nn.ReLU(), nn.ReLU(), nn.ReLU()
    assert list(nn.Sequential(first, second)[1:].append(third)) == [second, third]


@pytest.mark.parametrize("kind", ["parameters", "buffers"])
@pytest.mark.parametrize("options", [{"prefix": "net"}, {"recurse": False}, {"remove_duplicate": False}])
def test_options_of_the_walk_are_pytorchs(kind, options):
    ours, theirs = ([name for name, _ in getattr(tangled(lib), f"named_{kind}")(**options)] for lib in (mg, torch))
    assert ours == theirs


def test_members_keep_pytorchs_order_through_edits():
    def edited(lib):
        model, new = lib.nn.Module(), lambda: lib.nn.Parameter(lib.ones(1))
        model.late = None
        model.register_parameter("reserved", None)
        model.add_module("slot", None)
        model.register_buffer("promoted", lib.ones(1))
        model.register_buffer("fixed", new())
        model.register_buffer("dropped", lib.ones(1))
        model.first, model.second, model.child = new(), new(), lib.nn.Linear(1, 1)
        before, model.first = repr(model), None
        del model.dropped
        model.dropped = lib.ones(1)
        model.promoted, model.late, model.first, model.reserved = new(), new(), new(), new()
        model.slot = lib.nn.Linear(1, 1)
        return before, list(model.state_dict(prefix="a.")), [name for name, _ in model.named_buffers()]

    assert edited(mg) == edited(torch)


def test_members_are_found_by_path():
    model = tangled(mg)
    assert model.get_submodule("") is model
    assert model.get_submodule("body.0") is model.again
    assert model.get_parameter("body.2.weight") is model.head.weight
    assert model.get_buffer("cache") is model.cache
    with pytest.raises(AttributeError, match=r"Sequential has no module '7'; it has \['0', '1', '2'\]"):
        model.get_parameter("body.7.weight")
    with pytest.raises(AttributeError, match="no parameter 'count'"):
        model.get_parameter("count")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_pytorchs_tensors_of_any_float_type_load(dtype):
    theirs = tangled(torch).to(dtype)
    ours = tangled(mg).astype(str(dtype).removeprefix("torch."))
    ours.load_state_dict(theirs.state_dict(keep_vars=True))
    assert values(ours) == values(theirs)


def test_astype_converts_floats_and_keeps_identity():
    model = tangled(mg)
    model.body.requires_grad_(False)
    model.head(mg.ones(4)).sum().backward()
    tensors, snapshot, grad = [*model.parameters(), *model.buffers()], model.state_dict(), model.head.bias.grad
    assert model.astype(mg.float64) is model
    assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, tensors))
    assert [str(each.dtype) for each in (*tensors, grad)] == [*["float64"] * 5, "int64", "float64", "float64"]
    assert snapshot["scale"].dtype == model.plain.dtype == np.float32
    model.head(mg.ones(4)).sum().backward()
    assert_array_equal(model.head.bias.grad.numpy(), np.full(4, 2.0), strict=True)
    assert model.head.weight.grad is None
    with pytest.raises(TypeError, match=r"float type.*int8"):
        model.astype(mg.int8)


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda model: model.register_full_backward_hook(print), "register_hook"),
        (lambda model: nn.Linear(1, 1, True, mg.float64), "astype"),
    ],
)
def test_pytorchs_spellings_name_ours(call, ours):
    with pytest.raises((AttributeError, TypeError), match=ours):
        call(nn.Linear(1, 1))


def test_hooks_run_as_pytorchs():
    def calls(lib):
        class Affine(lib.nn.Module):
            def forward(self, x, shift=0):
                return 2 * x + shift

        module, seen = Affine(), []
        handles = [
            module.register_forward_pre_hook(lambda module, args: args[0] + 1),
            module.register_forward_pre_hook(lambda module, args: (args[0] * 3,), prepend=True),
            module.register_forward_pre_hook(lambda module, args, kwargs: (args, {"shift": 5}), with_kwargs=True),
            module.register_forward_hook(lambda module, args, output: seen.append((args, output))),
            module.register_forward_hook(lambda module, args, output: -output, prepend=True),
            module.register_forward_hook(lambda module, args, kwargs, y: y * kwargs.get("shift", 7), with_kwargs=True),
        ]
        once = module.register_forward_hook(lambda *_: (once.remove(), seen.append("once"))[1])
        for handle in handles:
            seen += [module(1), module(2, shift=1), module.forward(1)]
            handle.remove()
            handle.remove()
        return [*seen, module(1)]

    assert calls(mg) == calls(torch)


def negated(module, args, output):
    return -output


def test_a_copy_has_its_own_hooks():
    layer = nn.Identity()
    layer.handle = layer.register_forward_hook(negated)
    twin = copy.deepcopy(layer)
    assert twin(1) == -1
    twin.handle.remove()
    assert (layer(1), twin(1)) == (-1, 1)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize("make", [lambda: nn.Linear(1, 1), Doubled], ids=["layer", "users module"])
def test_jit_notices_hooks_and_what_they_read(make):
    module, settings, x = make(), {"factor": 3}, mg.ones(1)
    compiled = mg.jit(lambda x: module(x), strict=True)

    def check():
        assert_allclose(compiled(x).numpy(), module(x).numpy(), rtol=1e-6)

    check()
    first = module.register_forward_hook(negated)
    check()
    with module.register_forward_pre_hook(lambda module, args: args[0] * settings["factor"]):
        check()
        settings["factor"] = 5
        check()
    check()
    first.remove()
    check()


@pytest.mark.parametrize("jit", [lambda step: step, mg.jit], ids=["eager", "jit"])
def test_training_goes_on_after_astype_and_edits_of_a_list(jit):
    layers = nn.ModuleList([nn.Linear(2, 2)])
    optimizer = mg.optim.Adam(layers.parameters())

    @jit
    def step():
        optimizer.zero_grad()
        loss = sum(layer(mg.ones(2)).sum() for layer in layers)
        loss.backward()
        optimizer.step()
        return loss

    for change in [*[list] * 3, lambda: layers.astype(mg.float64), lambda: layers.insert(0, nn.Identity()), list]:
        change()
        expected = sum(layer(mg.ones(2)).sum() for layer in layers)
        assert_allclose(step().numpy(), expected.numpy(), atol=1e-6, strict=True)
    assert all(each.dtype == each.grad.dtype == np.float64 for each in layers.parameters())


@pytest.mark.parametrize("name", ["ModuleList", "Sequential"])
def test_lists_of_modules_are_edited_like_pytorchs(name):
    def edited(lib):
        items = getattr(lib, name)()
        items.extend([lib.Linear(1, size) for size in (1, 1, 1, 2, 3, 4)])
        items.insert(5, lib.ReLU())
        popped = items.pop(3)
        items += items[:2]
        del items[4:6]
        items[0] = lib.Identity(3, any=4)
        return repr(popped), repr(items), repr(items[::2]), repr(items + items), list(items.state_dict()), len(items)

    assert edited(nn) == edited(torch.nn)


def test_the_other_containers_are_edited_like_pytorchs():
    def edited(lib):
        model = lib.nn.Module()
        model.sparse = lib.nn.ModuleList([None, lib.nn.Linear(1, 1)])
        model.heads = lib.nn.ModuleDict({"b": lib.nn.Linear(1, 1), "a": lib.nn.Linear(1, 2), "c": lib.nn.ReLU()})
        model.heads.update([("d", model.heads.pop("b")), ("a", lib.nn.Linear(1, 3))])
        del model.heads["c"]
        model.listed = lib.nn.ParameterList([lib.ones(1), lib.nn.Parameter(lib.ones(2))]).append(lib.ones(3))
        model.named = lib.nn.ParameterDict({"z": lib.ones(1), "y": lib.ones(2)})
        model.named["x"] = model.listed[-1]
        shapes = [(key, tuple(each.shape)) for key, each in model.named_parameters()]
        return (
            shapes,
            list(model.state_dict()),
            repr(model.heads),
            "a" in model.heads,
            list(model.named),
            model.sparse[0],
        )

    assert edited(mg) == edited(torch)


def test_a_refused_edit_leaves_a_container_as_it_was():
    items, table = nn.ModuleList([nn.ReLU()]), nn.ModuleDict()
    for edit in lambda: items.extend([nn.ReLU(), mg.relu]), lambda: items.insert(0, 3):
        with pytest.raises(TypeError, match="ModuleList holds modules"):
            edit()
    with pytest.raises(KeyError, match="'keys'"):
        table.update({"fine": nn.ReLU(), "keys": nn.ReLU()})
    assert (len(items), len(table)) == (1, 0)


@pytest.mark.parametrize("shape", [(2, 6, 4), (0, 6, 4)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Flatten", ()),
        ("Flatten", (0, 1)),
        ("Flatten", (-1,)),
        ("Unflatten", (1, (2, -1))),
        ("Unflatten", (-1, (2, 2))),
    ],
)
def test_flatten_and_unflatten_are_pytorchs(shape, name, settings):
    x = np.arange(np.prod(shape)).reshape(shape)
    expected = getattr(torch.nn, name)(*settings)(torch.tensor(x))
    assert_array_equal(getattr(nn, name)(*settings)(x).numpy(), expected.numpy(), strict=True)


def test_bilinear_is_pytorchs():
    ours, theirs = nn.Bilinear(2, 3, 4), torch.nn.Bilinear(2, 3, 4)
    ours.load_state_dict(theirs.state_dict())
    x, y = torch.randn(5, 6, 2), torch.randn(5, 6, 3)
    assert_allclose(ours(x.numpy(), y.numpy()).numpy(), theirs(x, y).detach(), atol=1e-5)
    assert repr(ours) == repr(theirs)
