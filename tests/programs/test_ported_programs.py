"""Programs as PyTorch's users write them, run by both libraries. `lib` is either one."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
from jit_checks import eager, strict
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg

rng = np.random.default_rng(0)
IMAGES, TOKENS = rng.normal(size=(4, 2, 6, 6)), rng.integers(0, 7, (4, 5))


def prepared(lib, model):
    """In float64, with weights that depend on nothing but their shapes and order."""
    model, draws = model.astype(mg.float64) if lib is mg else model.double(), np.random.default_rng(1)
    weights = {name: lib.tensor(draws.normal(0, 0.4, p.shape)) for name, p in model.named_parameters()}
    model.load_state_dict(weights, strict=False)
    return model


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def residual_network_with_an_average_of_its_weights(lib, nn, F):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3))

        def forward(self, x):
            out = self.body(x)
            out += x  # which the first layer has changed
            F.leaky_relu(out, 0.1, inplace=True)
            return out

    layers = OrderedDict(stem=nn.Conv2d(2, 3, 3), block=Block(), pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten())
    model = prepared(lib, nn.Sequential(layers))
    average, x, y = copy.deepcopy(model).eval(), lib.tensor(IMAGES), lib.tensor(TOKENS[:, 0] % 3)
    model.stem.bias.requires_grad = False
    optimizer = lib.optim.SGD(model.named_parameters(), lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01)

    def step():
        descend(optimizer, F.cross_entropy(model(x), y, label_smoothing=0.1))
        with lib.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters()):
                mean += 0.1 * (weight - mean)
            for theirs, own in zip(average.buffers(), model.buffers()):
                theirs[...] = own
            return average(x).sum()

    return step


def translator_with_attention_and_tied_weights(lib, nn, F):
    layers = {"words": nn.Embedding(7, 4, padding_idx=0), "encoder": nn.GRU(4, 2, batch_first=True, bidirectional=True)}
    model = nn.ModuleDict(layers | {"decoder": nn.LSTMCell(8, 4), "out": nn.Linear(4, 7)})
    model.out.weight = model.words.weight
    optimizer, tokens = lib.optim.AdamW(prepared(lib, model).parameters(), lr=0.02), lib.tensor(TOKENS)

    def step():
        optimizer.zero_grad()
        for half in tokens[:2], tokens[2:]:  # gradients add up
            memory, _ = model.encoder(model.words(half))
            state, logits = (memory[:, -1], memory[:, 0]), []
            for time in range(2):
                scores = lib.where(half == 0, -np.inf, lib.einsum("btd,bd->bt", memory, state[0]))
                context = (F.softmax(scores, 1)[..., None] * memory).sum(1)
                state = model.decoder(lib.concatenate([model.words(half[:, time]), context], 1), state)
                logits.append(model.out(state[0]))
            F.cross_entropy(lib.stack(logits, 2), half[:, 1:3], ignore_index=0).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return norm

    return step


def adversaries_with_a_gradient_penalty(lib, nn, F):
    maker = prepared(lib, nn.Sequential(nn.ConvTranspose2d(2, 2, 4, 2, 1), nn.BatchNorm2d(2), nn.Tanh()))
    critic = nn.Sequential(nn.Conv2d(2, 2, 4, 2), nn.InstanceNorm2d(2, affine=True), nn.LeakyReLU(0.2, True))
    critic = prepared(lib, critic.extend([nn.Flatten(), nn.Linear(8, 1)]))
    making, judging = lib.optim.SGD(maker.parameters(), 0.01), lib.optim.RMSprop(critic.parameters(), 0.01, eps=1e-4)
    real, noise = lib.tensor(IMAGES), lib.tensor(IMAGES[..., ::2, ::2].copy())
    gradients = mg.gradients if lib is mg else torch.autograd.grad

    def step():
        fake = maker(noise)
        between = (0.3 * real + 0.7 * fake.detach()).requires_grad_(True)
        (slope,) = gradients(critic(between).sum(), between, create_graph=True)
        penalty = ((lib.linalg.norm(slope.reshape(4, -1), 2, 1) - 1) ** 2).mean()
        descend(judging, critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty)
        critic.requires_grad_(False)
        loss = descend(making, -critic(fake).mean())
        critic.requires_grad_(True)
        return loss + penalty

    return step


def u_net_with_a_checkpoint_and_a_subclassed_layer(lib, nn, F):
    class Centred(nn.Conv2d):
        def forward(self, x):
            weight = self.weight - self.weight.mean((1, 2, 3))[:, None, None, None]
            return F.conv2d(x, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    down = nn.Sequential(nn.MaxPool2d(2), Centred(2, 4, kernel_size=3, padding="same"), nn.GroupNorm(2, 4), nn.SiLU())
    model = prepared(lib, nn.ModuleList([down, nn.Conv2d(in_channels=6, out_channels=2, kernel_size=1)]))
    optimizer, x = lib.optim.Adagrad(model.parameters(), lr=0.05), lib.tensor(IMAGES[..., :5].copy())

    def step():
        low = mg.checkpoint(down, x) if lib is mg else torch.utils.checkpoint.checkpoint(down, x, use_reentrant=False)
        up = F.pad(F.interpolate(low, scale_factor=2, mode="bilinear", align_corners=True), [0, 1])
        logits = model[-1](lib.concatenate([x, up], 1))
        return descend(optimizer, F.binary_cross_entropy_with_logits(logits, lib.sigmoid(x)))

    return step


@pytest.mark.parametrize("wrap", [eager, pytest.param(strict, marks=pytest.mark.large)])
@pytest.mark.parametrize(
    "program",
    [
        residual_network_with_an_average_of_its_weights,
        translator_with_attention_and_tied_weights,
        adversaries_with_a_gradient_penalty,
        u_net_with_a_checkpoint_and_a_subclassed_layer,
    ],
)
def test_both_libraries_give_the_same_numbers(program, wrap):
    ours, theirs = (program(lib, lib.nn, lib.nn.functional) for lib in (mg, torch))
    ours = wrap(ours)
    assert_allclose([ours().item() for _ in range(12)], [theirs().item() for _ in range(12)], rtol=1e-6)
