"""`summary`, `profile` and `to_dot`."""

import re
import shutil
import subprocess
import threading
from itertools import count
from xml.etree import ElementTree

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.inspection import profiler


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(100, 10), nn.Sequential(nn.GRU(10, 10))
        self.act, self.unused, self.head = nn.ReLU(), nn.Linear(1, 1).requires_grad_(False), nn.Linear(10, 100)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.act(self.body(self.act(self.embed(tokens)))[0]))


TABLE = """\
Layer               Output          Parameters
----------------------------------------------
Tied                (4, 100)
  embed: Embedding  (4, 10)              1,000
  body: Sequential  (4, 10) (1, 10)
    0: GRU          (4, 10) (1, 10)        660
  act: ReLU         (4, 10), 2 calls
  unused: Linear                             2
  head: Linear      (4, 100)        (tied) 100
----------------------------------------------
1,762 parameters (7.0 kB), 1,760 trainable"""


def test_summary():
    def words(text):
        return [re.sub(r"(?<=\S) +|(?<=-)-+", " ", line).rstrip() for line in text.splitlines()]

    summary = mg.summary(model := Tied(), mg.arange(4))
    assert words(str(summary)) == words(repr(summary)) == words(TABLE)
    assert (summary.total, summary.trainable) == (1762, 1760)
    assert mg.summary(model).total == 1762 and "(4" not in str(mg.summary(model))
    assert str(mg.summary(model, tokens=mg.arange(4))) == str(summary)


@pytest.mark.parametrize("fails", [False, True])
def test_summary_changes_nothing(fails):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drop, self.calls = nn.BatchNorm1d(2), nn.Dropout().eval(), 0

        def forward(self, x):
            self.calls, self.cache = self.calls + 1, x
            self.norm.train()(x + mg.random.normal(size=2)).sum().backward()
            return x.reshape(5 if fails else 6)

    def state():
        tensors = {name: x.tolist() for name, x in model.state_dict().items()}
        return tensors, mg.random.get_state().item(), [(list(vars(m)), m.training, m._hooks) for m in model.modules()]

    model = Restless()
    before = state()
    if fails:
        with pytest.raises(ValueError, match="reshape"):
            mg.summary(model, mg.ones((3, 2)))
    else:
        assert "(6,)" in str(mg.summary(model, mg.ones((3, 2))))
    assert state() == before and model.calls == 0 and model.norm.weight.grad is None


def test_summary_takes_a_batch_of_one_through_batch_norm():
    assert "(1, 2)" in str(mg.summary(nn.BatchNorm1d(2), mg.ones((1, 2))))


def test_profile_counts_calls_time_and_memory(monkeypatch):
    monkeypatch.setattr(profiler, "perf_counter", count().__next__)  # a tick at each reading
    x = mg.ones((10, 100), requires_grad=True)
    with mg.profile() as p:
        mg.exp(mg.exp(x.T)).sum().backward()
        (thread := threading.Thread(target=mg.sin, args=[x])).start()
        thread.join()
    mg.cos(x)
    assert {name: (c.calls, c.seconds, c.bytes) for name, c in p.forward.items()} == {
        "transpose": (1, 1, 0),
        "exp": (2, 2, 8000),
        "sum": (1, 1, 4),
    }
    assert {name: c.calls for name, c in p.backward.items()} == {"transpose": 1, "exp": 2, "sum": 1}
    assert p.backward["exp"].bytes >= 8000 and p.backward["transpose"].bytes == 0
    assert str(p).splitlines()[2].split() == ["exp", "forward", "2", "2000.000", "25%", "8.0", "kB"]


class Double(mg.Op):
    note: str = ""

    def forward(self, x):
        return 2 * x

    def backward(self, grad, out, x):
        return 2 * grad


@pytest.mark.parametrize(
    "wrapped",
    [lambda f: f, mg.jit, mg.vmap, mg.detect_anomaly(), lambda f: lambda x: mg.checkpoint(f, x)],
    ids=["plain", "jit", "vmap", "anomaly", "checkpoint"],
)
def test_profile_changes_no_result(wrapped):
    gradient, x = mg.grad(lambda x: wrapped(lambda x: Double()(mg.tanh(x)))(x).sum()), mg.arange(3.0)
    with mg.profile() as p:
        inside = gradient(x)
    assert inside.tolist() == mg.grad(lambda x: (2 * mg.tanh(x)).sum())(x).tolist()
    assert p.forward["tanh"].calls == p.backward["tanh"].calls == 1 and p.backward["Double"].calls


def test_profile_ends_on_an_error():
    with pytest.raises(ValueError, match="matmul"), mg.profile() as p:
        mg.ones(2) @ mg.ones(3)
    mg.exp(mg.ones(1))
    assert "exp" not in p.forward and "ms in ops" in str(p)


def labels(text):
    """Every statement must be one that we know, with its label a whole quoted string."""
    statement = r'  (n\d+(?: -> n\d+)?) \[label="((?:[^"\\\n]|\\.)*)"(?:, style=filled, fillcolor="#\w+")?\];'
    return [re.fullmatch(statement, line).groups() for line in text.splitlines()[3:-1]]


def test_to_dot():
    w = mg.ones((2, 3), requires_grad=True)
    y = mg.exp(w * w)
    assert labels(mg.to_dot(y, [("w", w)])) == [
        ("n0", r"w\nfloat32 (2, 3)"),
        *[("n1", "multiply"), ("n2", "exp"), ("n3", "float32 (2, 3)")],
        *[("n0 -> n1", "(2, 3)"), ("n0 -> n1", "(2, 3)"), ("n1 -> n2", "(2, 3)"), ("n2 -> n3", "")],
    ]
    y.sum().backward()
    assert len(labels(mg.to_dot(y))) == 8
    assert len(labels(mg.to_dot(mg.checkpoint(mg.sin, w)))) == 5
    assert labels(mg.to_dot(mg.ones(1))) == [("n0", r"float32 (1,)\nno recorded history")]
    with pytest.raises(TypeError, match="takes a Tensor"):
        mg.to_dot([y])


def test_to_dot_of_a_long_tape():
    y = mg.ones(1, requires_grad=True)
    for _ in range(3000):
        y = -y
    assert mg.to_dot(y).count("negative") == 3000


# A user's text, and how it should appear.
SHOWN = {text: text for text in ['"]; a -> b [label="', "end\\", r"\N \G \l", "&amp; &#65; <b>", "{a|b}", "é重み"]}
SHOWN |= {"a\nb\0\udc80": r"a\nb\x00\udc80", "x" * 20_000: "x" * 77 + "..."}


def drawing_with(text):
    w = mg.ones(1, requires_grad=True)
    return mg.to_dot(Double(text)(w), {text: w})


@pytest.mark.parametrize("text", SHOWN, ids=range(len(SHOWN)))
def test_text_stays_inside_its_label(text):
    found = labels(drawing_with(text))
    assert len(found) == 5
    assert re.sub(r"\\(.)|&amp;", lambda m: m[1] or "&", found[0][1]) == SHOWN[text] + "nfloat32 (1,)"


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_text_as_it_is():
    run = subprocess.run(["dot", "-Tsvg"], input="".join(map(drawing_with, SHOWN)).encode(), capture_output=True)
    assert run.returncode == 0
    pictures = [ElementTree.fromstring(b"<?xml" + svg) for svg in run.stdout.split(b"<?xml")[1:]]
    assert [picture.find(".//{*}text").text for picture in pictures] == list(SHOWN.values())
