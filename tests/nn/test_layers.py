"""Every layer and loss, crossed with what all of them promise. Their options are crossed in their families' files."""

import inspect

import numpy as np
import pytest
from jit_checks import assert_identical, assert_same, strict
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from minigrad import nn
from minigrad.core import pytree

rng = np.random.default_rng(0)
ROWS, OTHERS, THIRDS = rng.normal(size=(3, 4, 6))
SIGNALS, IMAGES = rng.normal(size=(4, 4, 6)), rng.normal(size=(4, 2, 5, 6))
VOLUMES = IMAGES.reshape(4, 2, 2, 3, 5)
LABELS, SIGNS, CHANCES = np.array([5, 0, 2, 2]), np.array([1.0, -1, -1, 1]), rng.uniform(0.1, 0.9, (4, 6))
PADDING = np.arange(4) > np.array([[3], [1], [2], [3]])
BLOCK = {"dim_feedforward": 5, "dropout": 0.0, "batch_first": True}
PLAIN = [
    "CELU", "ELU", "GELU", "GLU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "LogSigmoid", "Mish", "PReLU",
    "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid", "Softplus", "Softsign", "Tanh", "Identity",
]  # fmt: skip

# By class: how to make one from either library's `nn`, and inputs that each have the batch as axis 0.
LAYERS = {name: (lambda nn, name=name: getattr(nn, name)(), ROWS) for name in PLAIN} | {
    "Softmax": (lambda nn: nn.Softmax(1), ROWS),
    "LogSoftmax": (lambda nn: nn.LogSoftmax(1), ROWS),
    "Linear": (lambda nn: nn.Linear(6, 3), ROWS),
    "Bilinear": (lambda nn: nn.Bilinear(6, 6, 2), ROWS, OTHERS),
    "Flatten": (lambda nn: nn.Flatten(), SIGNALS),
    "Unflatten": (lambda nn: nn.Unflatten(1, (2, 3)), ROWS),
    "Embedding": (lambda nn: nn.Embedding(6, 3, padding_idx=0), LABELS),
    "Conv1d": (lambda nn: nn.Conv1d(4, 2, 3, padding=1, groups=2, padding_mode="reflect"), SIGNALS),
    "Conv2d": (lambda nn: nn.Conv2d(2, 4, (3, 2), stride=2, padding=1, dilation=(1, 2)), IMAGES),
    "ConvTranspose1d": (lambda nn: nn.ConvTranspose1d(4, 2, 3, stride=2, output_padding=1), SIGNALS),
    "ConvTranspose2d": (lambda nn: nn.ConvTranspose2d(2, 2, 3, stride=2, padding=1, groups=2), IMAGES),
    "MaxPool1d": (lambda nn: nn.MaxPool1d(3, 2, 1), SIGNALS),
    "MaxPool2d": (lambda nn: nn.MaxPool2d(2, ceil_mode=True), IMAGES),
    "AvgPool1d": (lambda nn: nn.AvgPool1d(2), SIGNALS),
    "AvgPool2d": (lambda nn: nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGES),
    "AdaptiveAvgPool1d": (lambda nn: nn.AdaptiveAvgPool1d(3), SIGNALS),
    "AdaptiveAvgPool2d": (lambda nn: nn.AdaptiveAvgPool2d((2, 4)), IMAGES),
    "AdaptiveMaxPool1d": (lambda nn: nn.AdaptiveMaxPool1d(4), SIGNALS),
    "AdaptiveMaxPool2d": (lambda nn: nn.AdaptiveMaxPool2d((2, 4)), IMAGES),
    "AdaptiveMaxPool3d": (lambda nn: nn.AdaptiveMaxPool3d(1), VOLUMES),
    "PixelShuffle": (lambda nn: nn.PixelShuffle(2), SIGNALS.reshape(4, 4, 2, 3)),
    "PixelUnshuffle": (lambda nn: nn.PixelUnshuffle(2), SIGNALS[:, None]),
    "Unfold": (lambda nn: nn.Unfold((2, 3), (2, 1), 1, (1, 2)), IMAGES),
    "Fold": (lambda nn: nn.Fold((3, 3), 2, (1, 2), (0, 1)), SIGNALS),
    "EmbeddingBag": (lambda nn: nn.EmbeddingBag(6, 3, padding_idx=0), np.stack([LABELS, LABELS[::-1]], 1)),
    "Upsample": (lambda nn: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGES),
    "BatchNorm1d": (lambda nn: nn.BatchNorm1d(6, momentum=None), ROWS),
    "BatchNorm2d": (lambda nn: nn.BatchNorm2d(2), IMAGES),
    "InstanceNorm1d": (lambda nn: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), SIGNALS),
    "InstanceNorm2d": (lambda nn: nn.InstanceNorm2d(2), IMAGES),
    "Conv3d": (lambda nn: nn.Conv3d(2, 2, 2, padding=(1, 0, 0)), VOLUMES),
    "ConvTranspose3d": (lambda nn: nn.ConvTranspose3d(2, 1, (2, 1, 2), stride=(2, 1, 1)), VOLUMES),
    "MaxPool3d": (lambda nn: nn.MaxPool3d(2), VOLUMES),
    "AvgPool3d": (lambda nn: nn.AvgPool3d(2), VOLUMES),
    "AdaptiveAvgPool3d": (lambda nn: nn.AdaptiveAvgPool3d(1), VOLUMES),
    "BatchNorm3d": (lambda nn: nn.BatchNorm3d(2), VOLUMES),
    "InstanceNorm3d": (lambda nn: nn.InstanceNorm3d(2), VOLUMES),
    "GroupNorm": (lambda nn: nn.GroupNorm(2, 4), SIGNALS),
    "LayerNorm": (lambda nn: nn.LayerNorm(6), SIGNALS),
    "RMSNorm": (lambda nn: nn.RMSNorm(6), SIGNALS),
    "RNN": (lambda nn: nn.RNN(6, 3, batch_first=True), SIGNALS),
    "GRU": (lambda nn: nn.GRU(6, 3, batch_first=True, bidirectional=True), SIGNALS),
    "LSTM": (lambda nn: nn.LSTM(6, 3, 2, batch_first=True), SIGNALS),
    "RNNCell": (lambda nn: nn.RNNCell(6, 6, nonlinearity="relu"), ROWS, OTHERS),
    "GRUCell": (lambda nn: nn.GRUCell(6, 6), ROWS, OTHERS),
    "LSTMCell": (lambda nn: nn.LSTMCell(6, 3), ROWS),
    "MultiheadAttention": (lambda nn: nn.MultiheadAttention(6, 2, batch_first=True), *[SIGNALS] * 3, PADDING),
    "Transformer": (lambda nn: nn.Transformer(6, 2, 1, 1, **BLOCK), SIGNALS, SIGNALS[:, :3]),
    "TransformerDecoder": (
        lambda nn: nn.TransformerDecoder(nn.TransformerDecoderLayer(6, 2, norm_first=True, **BLOCK), 1),
        SIGNALS,
        SIGNALS[:, :3],
    ),
    "CrossEntropyLoss": (lambda nn: nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1), ROWS, LABELS),
    "NLLLoss": (lambda nn: nn.NLLLoss(ignore_index=0), ROWS, LABELS),
    "BCELoss": (lambda nn: nn.BCELoss(), CHANCES, CHANCES[::-1]),
    "BCEWithLogitsLoss": (lambda nn: nn.BCEWithLogitsLoss(), ROWS, CHANCES),
    "MSELoss": (lambda nn: nn.MSELoss(), ROWS, OTHERS),
    "L1Loss": (lambda nn: nn.L1Loss(), ROWS, OTHERS),
    "SmoothL1Loss": (lambda nn: nn.SmoothL1Loss(beta=0.5), ROWS, OTHERS),
    "HuberLoss": (lambda nn: nn.HuberLoss(), ROWS, OTHERS),
    "KLDivLoss": (lambda nn: nn.KLDivLoss(reduction="batchmean"), ROWS, CHANCES),
    "PoissonNLLLoss": (lambda nn: nn.PoissonNLLLoss(full=True), ROWS, 3 * CHANCES),
    "GaussianNLLLoss": (lambda nn: nn.GaussianNLLLoss(), ROWS, OTHERS, CHANCES),
    "MarginRankingLoss": (lambda nn: nn.MarginRankingLoss(1.0), ROWS[:, 0], OTHERS[:, 0], SIGNS),
    "HingeEmbeddingLoss": (lambda nn: nn.HingeEmbeddingLoss(), ROWS[:, 0], SIGNS),
    "CosineEmbeddingLoss": (lambda nn: nn.CosineEmbeddingLoss(), ROWS, OTHERS, SIGNS),
    "TripletMarginLoss": (lambda nn: nn.TripletMarginLoss(swap=True), ROWS, OTHERS, THIRDS),
    "CosineSimilarity": (lambda nn: nn.CosineSimilarity(), ROWS, OTHERS),
    "PairwiseDistance": (lambda nn: nn.PairwiseDistance(), ROWS, OTHERS),
}

every_layer = pytest.mark.parametrize("name", LAYERS)


def test_no_layer_is_left_out():
    """The padding layers only call `F.pad`, and the CTC loss has its batch second. `test_gathering.py` has those."""
    holders = {"Module", "Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
    inside_stacks = {"TransformerEncoderLayer", "TransformerDecoderLayer", "TransformerEncoder"}
    random = {"Dropout", "Dropout1d", "Dropout2d", "Dropout3d"}
    classes = {name for name in nn.__all__ if name[0].isupper() and "Pad" not in name} - {"Parameter", "CTCLoss"}
    assert classes - holders - inside_stacks - random == LAYERS.keys()


def ours(name, dtype=np.float64):
    mg.random.seed(0)
    make, *inputs = LAYERS[name]
    return make(nn).astype(dtype), [mg.tensor(x, dtype if x.dtype.kind == "f" else None) for x in inputs]


def theirs(name):
    make, *inputs = LAYERS[name]
    layer = make(torch.nn).double()
    layer.load_state_dict({key: torch.tensor(x.numpy()) for key, x in ours(name)[0].state_dict().items()})
    return layer, [torch.tensor(x.copy()) for x in inputs]


def energy(outputs):
    return sum(((y - 0.5) ** 2).mean() for y in pytree.flatten(outputs)[0])


def trained(lib, layer, inputs):
    """The first input, made a leaf if it can be, and the parameters."""
    return [x.requires_grad_() for x in inputs[:1] if x.dtype == lib.float64] + list(layer.parameters())


def trajectory(lib, layer, inputs, wrap=lambda step: step, steps=50):
    leaves = trained(lib, layer, inputs)
    optimizer = lib.optim.SGD(leaves, lr=0.02)

    @wrap
    def step():
        optimizer.zero_grad()
        loss = energy(layer(*inputs))
        loss.backward()
        optimizer.step()
        return loss

    losses = [step().item() for _ in range(steps)]
    return [losses, *[x.detach().numpy() for x in (leaves[0], *layer.state_dict().values())]]


def assert_all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, rtol=1e-6, atol=1e-8)


@every_layer
@pytest.mark.parametrize("steps", [5, pytest.param(50, marks=pytest.mark.large)])
def test_training_follows_pytorch(name, steps):
    assert_all_close(trajectory(mg, *ours(name), steps=steps), trajectory(torch, *theirs(name), steps=steps))


@pytest.mark.large
@every_layer
def test_fifty_compiled_steps_follow_pytorch(name):
    assert_all_close(trajectory(mg, *ours(name), strict), trajectory(torch, *theirs(name)))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "EmbeddingBag"])  # which has none in PyTorch
def test_a_gradient_penalty_has_pytorchs_gradient(name):
    def penalised(lib, gradients, layer, inputs):
        leaves = trained(lib, layer, inputs)
        energy(gradients(energy(layer(*inputs)), leaves, create_graph=True)).backward()
        return [leaf.grad.detach().numpy() for leaf in leaves]

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the others have no second derivative
        expected = penalised(torch, torch.autograd.grad, *theirs(name)) if name != "Hardsigmoid" else None
    actual = penalised(mg, mg.gradients, *ours(name))
    if expected is None:  # nor has this one
        expected = [np.where(abs(ROWS) < 3, 2 * (ROWS / 18 / ROWS.size - 0.5) / 18 / ROWS.size**2, 0)]
    assert_all_close(actual, expected)


@every_layer
def test_gradients_by_example_under_vmap_equal_a_loop(name):
    layer, inputs = ours(name)
    layer.eval()

    parameters = dict(layer.named_parameters())

    def loss(parameters, *example):
        return energy(mg.functional_call(layer, parameters, tuple(x[None] for x in example)))

    def of_example(*example):
        return mg.value_and_grad(loss, argnums=0 if name.startswith("Embedding") else (0, 1))(parameters, *example)

    batched = mg.vmap(of_example)(*inputs)
    looped = [pytree.flatten(of_example(*example))[0] for example in zip(*inputs)]
    assert_same(pytree.flatten(batched)[0], [mg.stack(each) for each in zip(*looped)], 1e-9, 1e-12)


@every_layer
def test_an_empty_batch_gives_gradients_of_zero(name):
    layer, inputs = ours(name)
    inputs = [x[:0].copy() for x in inputs]
    leaves = trained(mg, layer, inputs)
    sum(y.sum() for y in pytree.flatten(layer(*inputs))[0]).backward()
    assert not any(leaf.grad.any() for leaf in leaves)


@every_layer
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.sampled(2)
def test_16_bit_layers_keep_their_type_and_stay_close(name, dtype):
    layer, inputs = ours(name, getattr(mg, dtype))
    exact, same = ours(name)
    for y, expected in zip(*[pytree.flatten(out)[0] for out in (layer(*inputs), exact(*same))], strict=True):
        assert y.dtype == getattr(mg, dtype)
        assert_allclose(y.astype(np.float64).numpy(), expected.numpy(), rtol=0.03, atol=0.05)


@pytest.mark.parametrize("name", [*PLAIN, "Dropout", "Dropout1d", "Dropout2d"])
def test_inplace_writes_the_input_and_nothing_else_does(name):
    layer, x = getattr(nn, name)(), mg.tensor(SIGNALS, requires_grad=True)
    mg.random.seed(0)
    expected = layer(given := x * 1)
    assert_identical(given, x)
    if "inplace" in inspect.signature(type(layer)).parameters:
        mg.random.seed(0)
        type(layer)(inplace=True)(given)
        assert_identical(
            [given, mg.gradients(given.sum(), x, retain_graph=True)], [expected, mg.gradients(expected.sum(), x)]
        )
