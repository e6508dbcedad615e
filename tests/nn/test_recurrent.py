"""Recurrent layers and cells, against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stand_in import StandIn

import minigrad as mg
from minigrad import nn
from minigrad.compiler import program
from minigrad.core import pytree
from minigrad.nn.utils import rnn
from minigrad.ops.neural.loop import Loop

OPTIONS = [
    {},
    {"num_layers": 2, "bidirectional": True},
    {"num_layers": 3, "batch_first": True, "bias": False, "dropout": 1.0},
]
MODELS = [
    *[(kind, options) for kind in ("RNN", "GRU", "LSTM") for options in OPTIONS],
    *[("LSTM", {"proj_size": 2, **options}) for options in OPTIONS],
    ("RNN", {"nonlinearity": "relu", **OPTIONS[1]}),
    *[(kind, {"bias": bias}) for kind in ("RNNCell", "GRUCell", "LSTMCell") for bias in (True, False)],
    ("RNNCell", {"nonlinearity": "relu"}),
]
each_kind = pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])


def normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def flat(result):
    return pytree.flatten(result)[0]


def to_second_order(model, arrays, tensor, gradients):
    x, *states = inputs = [tensor(array, requires_grad=True) for array in arrays]
    results = flat(model(x, tuple(states) if len(states) == 2 else states[0] if states else None))
    inputs += model.parameters()
    first = gradients(sum((y * y + y).sum() for y in results), inputs, create_graph=True)
    second = gradients(sum((grad * grad).sum() for grad in first), inputs)
    return [y.detach().numpy() for y in (*results, *first, *second)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "options"), MODELS, ids=str)
@pytest.mark.sampled(2)
def test_results_and_two_derivatives_agree_with_pytorch(kind, options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs, ours = (
        getattr(torch.nn, kind)(3, 4, **options).double(),
        getattr(nn, kind)(3, 4, **options, dtype="float64"),
    )
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    for shape in [(2, 3), (3,)] if "Cell" in kind else [(5, 2, 3), (1, 1, 3), (4, 3)]:
        states = flat(theirs(torch.tensor(normal(*shape))))[0 if "Cell" in kind else 1 :]
        for given in [], [normal(*state.shape) + at for at, state in enumerate(states)]:
            arrays = [normal(*shape), *given]
            expected = to_second_order(theirs, arrays, torch.tensor, torch.autograd.grad)
            for a, b in zip(to_second_order(ours, arrays, mg.tensor, mg.gradients), expected, strict=True):
                assert_allclose(a, b, rtol=1e-9, atol=1e-10, strict=True)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"), [("RNN", {}), ("GRU", OPTIONS[1]), ("LSTM", {"proj_size": 2, **OPTIONS[1]})]
)
@pytest.mark.parametrize(("lengths", "batch_first"), [([4, 4, 1], False), ([1, 4, 3], True)])
def test_packed_sequences_agree_with_pytorch(kind, options, lengths, batch_first):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs, ours = (
        getattr(torch.nn, kind)(3, 4, **options).double(),
        getattr(nn, kind)(3, 4, **options, dtype="float64"),
    )
    ours.load_state_dict(theirs.state_dict())
    states = [normal(*state.shape) for state in flat(theirs(torch.ones(1, 3, 3).double()))[1:]]
    arrays, found = [normal(3, 5, 3) if batch_first else normal(5, 3, 3), *states], []
    for lib, layer, gradients in (mg, ours, mg.gradients), (torch, theirs, torch.autograd.grad):

        def model(x, hx, utils=lib.nn.utils.rnn, layer=layer, tensor=lib.tensor):
            packed, last = layer(utils.pack_padded_sequence(x, tensor(lengths), batch_first, not batch_first), hx)
            fields = [tensor(field.tolist()) for field in packed[1:] if field is not None]
            return packed.data, fields, utils.pad_packed_sequence(packed, batch_first, -1, 6), last

        model.parameters = layer.parameters
        found.append(to_second_order(model, arrays, lib.tensor, gradients))
    for a, b in zip(*found, strict=True):
        assert_allclose(a, b, rtol=1e-9, atol=1e-10, strict=True)


def test_padding_and_packing_lists_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    arrays, utils = [normal(2, 3), normal(4, 3), normal(1, 3)], torch.nn.utils.rnn
    tensors = [torch.tensor(x) for x in arrays]
    for options in (), (True, 7.0, "left"):
        assert_array_equal(rnn.pad_sequence(arrays, *options), utils.pad_sequence(tensors, *options), strict=True)
    for a, b in zip(rnn.pack_sequence(arrays, False), utils.pack_sequence(tensors, False), strict=True):
        assert_array_equal(a, b, strict=True)


def test_packed_sequences_under_jit_and_vmap():
    layer, xs = nn.GRU(3, 4, bidirectional=True), mg.tensor(normal(2, 3, 2, 3, dtype="float32"))

    def model(x):
        packed, h = layer(rnn.pack_padded_sequence(x, [1, 3], enforce_sorted=False))
        return rnn.pad_packed_sequence(packed)[0], h

    assert_close(mg.jit(model, strict=True)(xs[0]), model(xs[0]))
    assert_close([y[1] for y in mg.vmap(model)(xs)], model(xs[1]))


def outcome(model, x, **options):
    results = flat(model(x))
    return [*results, *mg.gradients(sum((y * y).sum() for y in results), list(model.parameters()), **options)]


def assert_close(actual, expected, tolerance=1e-5):
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a.astype("float64").numpy(), b.astype("float64").numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("kind", "options"), [(nn.GRU, {}), (nn.LSTM, {"proj_size": 2}), (nn.LSTMCell, {})])
def test_jit_and_vmap_equal_plain_calls(kind, options):
    model, xs = kind(3, 4, **options), mg.tensor(normal(2, 2, 3, dtype="float32"))
    compiled = mg.jit(lambda x: outcome(model, x), strict=True)
    for at, x in enumerate(xs):
        assert_close(compiled(x), outcome(model, x))
        assert_close([y[at] for y in flat(mg.vmap(model)(xs))], flat(model(x)))


def test_the_compiler_gets_whole_loops(monkeypatch):
    seen, decompose = [], program.decompose

    def watched(graph):
        seen.extend(node.op._name for node in graph.nodes if isinstance(node.op, Loop))
        decompose(graph)

    monkeypatch.setattr(program, "decompose", watched)
    model = nn.RNN(3, 4)
    mg.jit(lambda x: outcome(model, x), strict=True)(mg.ones((2, 1, 3)))
    assert seen == ["elman", "elman_gradient"]


@each_kind
def test_16_bit_floats_carry_their_states_in_float32(kind):
    narrow, wide, x = kind(3, 4, dtype=mg.bfloat16), kind(3, 4), mg.tensor(normal(50, 2, 3), mg.bfloat16)
    wide.load_state_dict(narrow.state_dict())
    for a, b in zip(flat(narrow(x)), flat(wide(x)), strict=True):
        assert (a.dtype, b.dtype) == (mg.bfloat16, mg.float32)
        assert_array_equal(a.numpy(), b.astype(mg.bfloat16).numpy())


@each_kind
def test_an_empty_batch_gives_gradients_of_zero(kind):
    model = kind(3, 4, bidirectional=True)
    results = outcome(model, mg.ones((5, 0, 3)))
    assert results[0].shape == (5, 0, 8)
    assert not any(y.numpy().any() for y in results)


@each_kind
@pytest.mark.usefixtures("stand_in_cupy")
def test_zero_states_are_made_on_the_device_of_the_input(kind):
    model, x = kind(3, 4, bias=False), normal(2, 2, 3, dtype="float32")
    moved = {name: mg.asarray(StandIn(value.numpy().copy())) for name, value in model.named_parameters()}
    assert_close(flat(mg.functional_call(model, moved, mg.asarray(StandIn(x)))), flat(model(x)))


def test_dropout_acts_between_layers_and_only_in_training():
    model, plain, x = nn.GRU(3, 8, 2, dropout=0.5), nn.GRU(3, 8, 2), mg.ones((4, 2, 3))
    plain.load_state_dict(model.state_dict())
    (out, h), (plain_out, plain_h) = model(x), plain(x)
    assert (h[0] == plain_h[0]).all() and (out != plain_out).any() and (out != 0).all()
    assert (model.eval()(x)[0] == plain_out).all()
    with pytest.warns(match="num_layers=1"):
        nn.GRU(3, 4, dropout=0.5)


def test_weights_start_uniform():
    values = np.concatenate([each.numpy().ravel() for each in nn.LSTM(30, 25).parameters()])
    assert_allclose([values.min(), values.max(), values.std()], [-0.2, 0.2, 0.2 / 3**0.5], rtol=0.05)


def test_saturated_gates_give_no_nan():
    assert all(np.isfinite(y.numpy()).all() for y in outcome(nn.LSTM(3, 4), 1e30 * normal(3, 2, 3, dtype="float32")))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.RNN(3, 4, nonlinearity="gelu"), ValueError, "'tanh' or 'relu'"),
        (lambda: nn.GRU(3, 0), ValueError, "hidden_size must be at least 1"),
        (lambda: nn.GRU(3, 4, 2, dropout=2), ValueError, "GRU.*2"),
        (lambda: nn.GRU(3, 4, proj_size=2), TypeError, "proj_size"),
        (lambda: nn.LSTM(3, 4, proj_size=4), ValueError, "less than hidden_size"),
        (lambda: nn.GRU(3, 4)(mg.ones((5, 2, 4))), ValueError, r"\(time, batch, 3\) or \(time, 3\), not \(5, 2, 4\)"),
        (lambda: nn.GRU(3, 4)(mg.ones((0, 2, 3))), ValueError, "no time steps"),
        (lambda: nn.GRU(3, 4)(mg.ones((5, 3), "int64")), TypeError, "floats"),
        (lambda: nn.GRU(3, 4)(mg.ones((5, 2, 3)), mg.ones((1, 1, 4))), ValueError, r"\(1, 2, 4\), not \(1, 1, 4\)"),
        (lambda: nn.GRUCell(3, 4)(mg.ones((5, 2, 3))), ValueError, "GRUCell: the input"),
        (lambda: nn.LSTMCell(3, 4)(mg.ones(3), mg.ones((2, 4))), TypeError, "pair"),
        (lambda: rnn.pack_padded_sequence(mg.ones((3, 2)), [1, 2]), ValueError, "enforce_sorted=False"),
        (lambda: rnn.pack_padded_sequence(mg.ones((3, 2)), [4, 1]), ValueError, "from 1 to 3"),
        (lambda: rnn.pack_padded_sequence(mg.ones((3, 2)), [1, 0]), ValueError, "from 1 to 3"),
        (lambda: rnn.pack_padded_sequence(mg.ones((3, 2)), [2, 1], True), ValueError, "batch_first=True"),
        (lambda: rnn.pad_packed_sequence(rnn.pack_sequence([[1, 2]]), total_length=1), ValueError, "longest, 2"),
        (lambda: rnn.pad_sequence([mg.ones((1, 2)), mg.ones((1, 3))]), ValueError, r"\(1, 2\), \(1, 3\)"),
        (lambda: nn.GRU(3, 4)(rnn.PackedSequence(mg.ones((4, 3)), [2, 1])), ValueError, "add up to 4"),
    ],
)
def test_errors_name_the_fault(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("options", [{}, {"proj_size": 5}], ids=str)
def test_the_unrolled_gradient_has_the_same_bits(options):
    model, x = nn.LSTM(3, 20, batch_first=True, bidirectional=True, **options), normal(7, 6, 3, dtype="float32")
    for a, b in zip(outcome(model, x, create_graph=True), outcome(model, x), strict=True):
        assert_array_equal(a.numpy(), b.numpy())
