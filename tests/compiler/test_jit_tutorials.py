"""Ten programs in the style of PyTorch's tutorials, written with no regard for `jit`. Each yields its step first."""

import copy
import math
import random

import numpy as np
import pytest
from jit_checks import assert_identical, assert_same, compilations, eager, way

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from minigrad.compiler.frontend import budget
from minigrad.core import pytree


def classifier(jit):
    X, Y = np.random.randn(10, 1, 6, 6).astype(np.float32), np.random.randint(3, size=10)
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.25), nn.Linear(8, 3))
    optimizer, meter, log = optim.SGD(net.parameters(), lr=0.1, momentum=0.9), {"correct": 0}, []

    @jit
    def step(i, images, labels):
        net.train()
        images, labels = mg.tensor(images), mg.tensor(labels)
        optimizer.zero_grad()
        outputs = net(images)
        loss = F.cross_entropy(outputs, labels)
        loss.backward()
        optimizer.step()
        meter["correct"] += (outputs.argmax(axis=1) == labels).sum().item()
        if i % 4 == 0:
            log.append(f"[{i}] {meter['correct']} correct")
        return loss.item()

    yield step
    for i in range(9):
        batch = slice(i % 3 * 4, i % 3 * 4 + 4)  # the last of an epoch is smaller
        yield step(i, X[batch], Y[batch]), list(log), net.state_dict()


def gan(jit):
    G = nn.Sequential(nn.ConvTranspose2d(3, 1, 2, bias=False), nn.BatchNorm2d(1), nn.Tanh())
    D = nn.Sequential(nn.Conv2d(1, 1, 2, bias=False), nn.Sigmoid(), nn.Flatten(0))
    for_g, for_d, criterion = optim.Adam(G.parameters()), optim.Adam(D.parameters()), nn.BCELoss()

    @jit
    def step(real):
        D.zero_grad()
        label = mg.full((len(real),), 1.0)
        criterion(out := D(real), label).backward()
        score, fake = out.mean().item(), G(mg.random.normal(size=(len(real), 3, 1, 1)))
        label[...] = 0.0
        criterion(D(fake.detach()), label).backward()
        for_d.step()
        G.zero_grad()
        label[...] = 1.0
        (error := criterion(D(fake), label)).backward()
        for_g.step()
        return score, error.item()

    yield step
    for _ in range(5):
        yield step(mg.random.normal(size=(4, 1, 2, 2))), G.state_dict(), D.state_dict()


def autoencoder(jit):
    model = nn.ModuleDict({"encoder": nn.Linear(6, 4), "decoder": nn.Linear(2, 6)})
    optimizer, steps, total = optim.Adam(model.parameters()), 0, 0.0

    @jit
    def step(x):
        nonlocal steps, total
        steps += 1
        optimizer.zero_grad()
        code = model["encoder"](x)
        mu, logvar = code[:, :2], code[:, 2:]
        rebuilt = F.sigmoid(model["decoder"](mu + mg.exp(0.5 * logvar) * mg.random.normal(size=mu.shape)))
        divergence = -0.5 * mg.sum(1 + logvar - mu**2 - logvar.exp())
        loss = F.binary_cross_entropy(rebuilt, x, reduction="sum") + min(1.0, steps / 4) * divergence
        loss.backward()
        total += loss.item()
        optimizer.step()

    yield step
    for _ in range(6):
        yield step(mg.random.uniform(size=(3, 6))), total, model.state_dict()


def diffusion(jit):
    model, alpha_bar, losses = nn.Linear(3, 2), mg.cumprod(1 - mg.linspace(0.01, 0.2, 10), 0), []
    average, optimizer = copy.deepcopy(model).requires_grad_(False), optim.AdamW(model.parameters(), lr=0.05)

    @jit
    def step(x):
        t, noise = mg.random.randint(0, 10, size=(len(x),)), mg.random.normal(size=x.shape)
        kept = alpha_bar[t][:, None]
        given = [kept.sqrt() * x + (1 - kept).sqrt() * noise, t.astype(mg.float32)[:, None].sin()]
        loss = F.mse_loss(model(mg.concatenate(given, -1)), noise)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if len(losses) < 4:
            average.load_state_dict(model.state_dict())
        else:
            with mg.no_grad():
                for old, new in zip(average.parameters(), model.parameters()):
                    old[...] = 0.9 * old + 0.1 * new
        losses.append(loss.item())
        return norm

    yield step
    for _ in range(8):
        yield step(mg.random.normal(size=(4, 2))), list(losses), average.state_dict()


def q_learning(jit):
    policy, target = nn.Linear(3, 2), nn.Linear(3, 2)
    optimizer, states = optim.AdamW(policy.parameters(), lr=0.05), list(mg.random.normal(size=(99, 1, 3)))
    memory = [(states[i], mg.tensor([[i % 2]]), states[i - 1] if i % 3 else None) for i in range(99)]

    @jit
    def optimize():
        before, actions, after = zip(*random.sample(memory, 40))
        q, values = mg.take_along_axis(policy(mg.concatenate(before)), mg.concatenate(actions), 1), mg.zeros(40)
        with mg.no_grad():  # on a new number of rows each time
            alive = mg.tensor([state is not None for state in after])
            values[alive] = target(mg.concatenate([state for state in after if state is not None])).max(1)
        loss = F.smooth_l1_loss(q, (1 + 0.9 * values)[:, None])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(policy.parameters(), 0.1)
        optimizer.step()
        new, old = policy.state_dict(), target.state_dict()
        target.load_state_dict({key: 0.1 * new[key] + 0.9 * old[key] for key in new})
        return loss.item()

    yield optimize
    for _ in range(20):
        yield optimize(), target.state_dict()


def policy_gradient(jit):
    actor, stats = nn.Linear(3, 2), {}
    optimizer, seen = optim.Adam(actor.parameters()), mg.random.normal(size=(16, 3))
    actions, advantages = mg.random.randint(2, size=(16, 1)), mg.random.normal(size=16)

    @jit
    def update(rows, progress):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - progress)
        log_ratio = mg.take_along_axis(F.log_softmax(actor(seen[rows]), -1), actions[rows], 1).squeeze(1) + math.log(2)
        ratio, gain = log_ratio.exp(), advantages[rows] - advantages[rows].mean()
        loss = mg.maximum(-gain * ratio, -gain * ratio.clip(0.8, 1.2)).mean()
        if (ratio - 1 - log_ratio).mean().item() > 10:
            return
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(actor.parameters(), 0.5 - progress / 2)
        optimizer.step()
        stats.update(loss=loss.item())

    yield update
    for n in range(6):
        yield update(np.random.permutation(16)[:4], n / 6), dict(stats), actor.state_dict()


def language_model(jit):
    model = nn.ModuleList([nn.Embedding(5, 3), nn.LSTM(3, 4), nn.Linear(4, 5)])
    optimizer, text = optim.SGD(model.parameters(), lr=0.5), mg.random.randint(5, size=(16, 2))
    hidden = mg.zeros((1, 2, 4)), mg.zeros((1, 2, 4))

    @jit
    def step(x, y):
        nonlocal hidden
        model.zero_grad()
        out, hidden = model[1](model[0](x), tuple(each.detach() for each in hidden))
        loss = F.cross_entropy(model[2](out).reshape(-1, 5), y.reshape(-1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        return loss.item()

    yield step
    for i in range(0, 15, 3):
        yield step(text[i : i + 3], text[i + 1 : i + 4]), hidden, model.state_dict()


def padded_sentences(jit):
    model = nn.ModuleList([nn.Embedding(6, 4)])
    optimizer, totals = optim.SGD(model.parameters(), lr=1.0), {"tokens": 0}
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda n: (n + 1) ** -0.5)

    @jit
    def step(tokens):
        x, gold = model[0](tokens[:, :-1]), tokens[:, 1:]
        logits = F.scaled_dot_product_attention(x, x, x, is_causal=True) @ model[0].weight.T
        loss = F.cross_entropy(logits.reshape(-1, 6), gold.reshape(-1), ignore_index=0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        totals["tokens"] += (gold != 0).sum().item()
        return loss.item()

    yield step
    for longest in range(3, 10):
        rows = [mg.random.randint(1, 6, size=length) for length in (2, longest)]
        yield step(nn.utils.rnn.pad_sequence(rows, batch_first=True)), dict(totals), model.state_dict()


def recommender(jit):
    users, items = model = nn.ModuleList([nn.Embedding(7, 3), nn.Embedding(9, 3)])
    optimizer, history = optim.Adam(model.parameters(), lr=0.05), []

    @jit
    def step(user, liked):
        other = np.random.randint(0, 9, size=len(user))
        user, liked, other = mg.tensor(user), mg.tensor(liked), mg.tensor(other)
        margin = (users(user) * items(liked)).sum(1) - (users(user) * items(other)).sum(1)
        loss = -F.logsigmoid(margin).mean() + 0.01 * (users(user) ** 2).sum() / len(user)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())

    yield step
    for _ in range(5):
        yield step(np.random.randint(7, size=4), np.random.randint(9, size=4)), list(history), model.state_dict()


def meta_learning(jit):
    model = nn.Sequential(nn.Linear(1, 5), nn.Linear(5, 1))
    optimizer = optim.Adam(model.parameters(), lr=0.05)

    def error(w, phase):
        x = np.random.uniform(-3, 3, (4, 1))
        x, y = mg.tensor(x, mg.float32), mg.tensor(np.sin(x + phase), mg.float32)
        return F.mse_loss(F.linear(F.relu(F.linear(x, w[0], w[1])), w[2], w[3]), y)

    @jit
    def step():
        loss, weights = 0.0, list(model.parameters())
        for phase in np.random.uniform(0, np.pi, 2):
            grads = mg.gradients(error(weights, phase), weights, create_graph=True)
            loss = loss + error([w - 0.1 * g for w, g in zip(weights, grads)], phase)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    yield step
    for _ in range(5):
        yield step(), [w.grad for w in model.parameters()]


def ran(program, jit):
    """A program's results, the way that each call took, and its step."""
    random.seed(0), np.random.seed(0), mg.random.seed(0)
    step = next(calls := program(jit))
    results, ways = zip(*[(result, jit is eager or way(step)) for result in calls])
    return _floats_as_arrays(results), ways, step


def _floats_as_arrays(tree):
    return pytree.map_leaves(lambda x: np.array(x) if type(x) is float else x, tree)


MOST_COMPILATIONS = {
    classifier: 2,
    gan: 1,
    autoencoder: 1,
    diffusion: 3,
    q_learning: 4,
    policy_gradient: 1,
    language_model: 1,
    padded_sentences: 3,
    recommender: 1,
    meta_learning: 1,
}


@pytest.mark.parametrize("program", MOST_COMPILATIONS)
def test_a_tutorial_is_compiled_and_agrees_with_eager_mode(program):
    results, ways, step = ran(program, mg.jit)
    assert_same(results, ran(program, eager)[0])
    assert compilations(step) <= MOST_COMPILATIONS[program]
    assert set(ways[:3]) == {"deferred"} and set(ways[3:]) == {"eagerly" if program is padded_sentences else "deferred"}


# What those programs brought up


def test_three_sizes_within_a_call_give_the_same_bits_in_any_order():
    x, results = mg.random.normal(size=99), []
    for order in (33, 66, 99), (99, 66, 33):
        sizes = iter(order)
        f = mg.jit(lambda: mg.exp(x[: next(sizes)]).sum().item())  # noqa: B023
        results.append({size: f() for size in order})
        assert "at once" not in f.explain()
    assert_identical(*[sorted(each.items()) for each in results])


def test_sizes_that_vary_under_a_gradient_run_eagerly():
    w, sizes = mg.ones(3).requires_grad_(), iter(range(4, 30))
    f = mg.jit(lambda x: mg.gradients((w * w * mg.exp(x[: next(sizes)])).sum(), w)[0].tolist())
    assert [f(mg.zeros((30, 3))) for _ in range(20)] == [[2.0 * n] * 3 for n in range(4, 24)]
    assert way(f) == "eagerly" and compilations(f) == 3


@pytest.mark.parametrize("activation", [mg.tanh, mg.abs, lambda x: mg.linalg.norm(x) * x[::-1]])
def test_gradients_with_a_graph_follow_what_has_a_history_in_each_call(activation, monkeypatch):
    monkeypatch.setattr(budget, "_FREE", 99)

    def program(jit):
        x, w, seed = (mg.random.normal(size=3).requires_grad_() for _ in range(3))

        @jit
        def f():
            y = activation(x * w) * w + x
            y.sum().item() if len(log) % 2 else None  # so that the saved values are of an earlier segment
            [first] = mg.gradients(y, [x], [seed], create_graph=True)
            log.append(None)
            return first

        log = []
        yield f
        for n in range(12):
            w.requires_grad, seed.requires_grad = n < 8, n < 4
            first = f()
            [second] = mg.gradients((first * first * x).sum(), [x], create_graph=True)
            yield first, mg.gradients((second * first).sum(), [each for each in (x, w, seed) if each.requires_grad])

    results, ways, _ = ran(program, mg.jit)
    assert_same(results, ran(program, eager)[0])
    assert set(ways) == {"deferred"}
