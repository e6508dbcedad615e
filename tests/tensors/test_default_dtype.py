"""With float64 as the default, no op sees float32; and all that remembers a trace notices a change of the default."""

import itertools

import numpy as np
import pytest
from jit_checks import assert_same, way
from op_cases import CASES

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.core import pytree
from minigrad.core.op import Primitive


@pytest.fixture(autouse=True)
def restored():
    yield
    mg.set_default_dtype(mg.float32)


@pytest.fixture
def narrow(monkeypatch):
    """Sets the default to float64, and gives the ops that then take or give single precision."""
    found, run = set(), Primitive._run

    def watched(op, *inputs):
        out = run(op, *inputs)
        if any(x.dtype in (mg.float32, mg.complex64) for x in pytree.flatten((inputs, out))[0]):
            found.add(op._name)
        return out

    monkeypatch.setattr(Primitive, "_run", watched)
    mg.set_default_dtype(mg.float64)
    return found


MADE = """
    mg.tensor(0.1); mg.tensor([1, 0.1]); mg.asarray([[0.1]]); mg.zeros(2); mg.ones(2); mg.full(2, 0.1); mg.eye(2)
    mg.arange(0.0, 1, 0.1); mg.linspace(0, 1, 4); mg.exp(1); mg.add(0.1, 1); mg.where(n > 1, 0.1, 0); n / 3; n * 0.1
    n.mean(); n.std(); mg.sqrt(n); mg.median(n); mg.linalg.norm(n); F.softmax(n, 0); (n > 1) * 0.1
    mg.random.normal(size=2); mg.random.uniform(size=2); mg.data.default_collate([0.1, 0.2]); nn.Linear(2, 2).weight
    nn.BatchNorm1d(2).running_var; mg.tensor(0.1j); n * 0.1j; mg.linspace(0, 1j, 3); mg.array_api.empty(2)
    mg.Graph().input("x", 2); mg.Graph().source(list, 2)
"""


@pytest.mark.parametrize("code", [each.strip() for line in MADE.strip().splitlines() for each in line.split(";")])
def test_new_floats_have_the_default_type(code):
    for dtype, expected in ("float64", ("float64", "complex128")), (mg.float32, ("float32", "complex64")):
        mg.set_default_dtype(dtype)
        assert mg.get_default_dtype() == dtype
        assert eval(code, globals(), {"n": mg.arange(1, 4)}).dtype == expected["j" in code]


def test_tensors_keep_their_precision():
    mg.set_default_dtype(mg.float64)
    x = mg.ones(2, mg.float32)
    assert [y.dtype for y in (x * 0.1, x * 1j, x / mg.arange(2), x.mean())] == ["f4", "c8", "f4", "f4"]
    assert (repr(mg.ones(1)), repr(x)) == ("Tensor([1.])", "Tensor([1., 1.], dtype=float32)")


@pytest.mark.parametrize("dtype", [mg.float16, mg.int64, mg.complex128, None])
def test_other_defaults_are_refused(dtype):
    with pytest.raises(TypeError, match="float32 or float64"):
        mg.set_default_dtype(dtype)


def test_no_op_of_the_table_passes_through_float32(narrow):
    found = {}
    for case in CASES:
        if case.float_type in (None, "float64") and not any(x.dtype in ("f4", "c8") for x in case.arrays()):
            for dtype in [{"f": "float64", "i": "int32", "b": "bool"}[kind] for kind in case.kinds if kind in "fib"]:
                tensors = [mg.tensor(x, requires_grad=x.dtype.kind == "f") for x in case.arrays(dtype)]
                results = pytree.flatten(case.function(*tensors))[0]
                if recorded := [abs(y).sum() for y in results if y.requires_grad]:
                    mg.gradients(recorded, [x for x in tensors if x.requires_grad], zeros=True)
                if narrow or any(y.dtype == "float32" for y in results):
                    found[case.name] = narrow.copy()
                narrow.clear()
    assert not found


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_samples_are_those_of_exact_arithmetic(narrow, mode):
    for length, size in itertools.product([2, 14, 26], range(2, 90)):
        picked = F.interpolate(mg.arange(float(length))[None, None], size, mode=mode)
        assert picked[0, 0].tolist() == [(2 * at + (mode != "nearest")) * length // (2 * size) for at in range(size)]


def images():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GELU(), nn.AvgPool2d(2), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3)), lambda: mg.random.normal(size=(4, 1, 6, 6))


def text():
    layers = nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.RMSNorm(4), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 3)), lambda: mg.random.randint(5, size=(4, 3))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][-1]


def sequences():
    return Recurrent(2, 3), lambda: mg.random.uniform(size=(5, 4, 2))


@pytest.mark.parametrize("program", [images, text, sequences])
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "RMSprop", "Adagrad", "LBFGS"])
def test_training_stays_in_float64(narrow, program, optimizer):
    model, draw = program()
    opt = getattr(mg.optim, optimizer)(model.parameters(), lr=0.01, **({"max_iter": 2} if optimizer == "LBFGS" else {}))
    schedule = mg.optim.lr_scheduler.CosineAnnealingLR(opt, 3)
    samples = [(label, 0.1 * label) for label in (0, 2, 1, 1)] * 2
    for labels, weights in mg.data.DataLoader(samples, 4, shuffle=True):

        def closure(labels=labels, weights=weights):
            opt.zero_grad()
            loss = (F.cross_entropy(model(draw()), labels, reduction="none", label_smoothing=0.1) * weights).mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return loss

        opt.step(closure)
        schedule.step()
    state = pytree.flatten([model.state_dict(), opt.state_dict()])[0]
    assert not narrow and not [x for x in state if getattr(x, "dtype", None) == "float32"]


def test_transforms_stay_in_float64(narrow):
    def f(x):
        total, steps = mg.scan(lambda total, x: (total + abs(x) ** 3 / 3, mg.relu(x)), 0.1, x)
        return total * mg.linalg.norm(steps)

    mg.vmap(mg.hessian(f))(mg.tensor([[0.0, 0.3], [0.1, 0.2]]))
    mg.jvp(f, (mg.tensor([0.1, 0.2]),), (mg.ones(2),))
    assert not narrow


@pytest.mark.parametrize("expected_way", ["whole", "deferred"])
def test_jit_notices_a_new_default(expected_way):
    calls = []

    def f(n, scale):
        if expected_way == "deferred":
            calls.append(n)
        return n / 3, n * scale, mg.ones(2) * scale, mg.zeros(1, mg.get_default_dtype()), mg.tensor(scale)

    compiled, n = mg.jit(f, strict=True), mg.arange(3)
    for dtype in mg.float32, mg.float64, mg.float32, mg.float64:
        mg.set_default_dtype(dtype)
        for scale in 0.1, 0.2, 0.3:
            results = compiled(n, scale)
            assert_same(results, f(n, scale), 0, 0)
        assert {y.dtype for y in results} == {dtype} and way(compiled) == expected_way


def test_a_jitted_function_may_set_the_default():
    @mg.jit
    def f(n):
        mg.set_default_dtype(mg.float64)
        return n / 3

    for _ in range(3):
        mg.set_default_dtype(mg.float32)
        assert f(mg.arange(2)).tolist() == [0, 1 / 3] and mg.get_default_dtype() == mg.float64


def test_a_custom_op_is_traced_again():
    class Tenth(mg.Op):
        def forward(self, x):
            return x * np.asarray(0.1, mg.get_default_dtype())

    for dtype in mg.float32, mg.float64:
        mg.set_default_dtype(dtype)
        assert mg.jit(Tenth())(mg.ones(1, mg.float32)).dtype == dtype
