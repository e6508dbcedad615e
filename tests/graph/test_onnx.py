"""Exported models in ONNX Runtime: networks, hard values, names and errors."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_checks import assert_agrees, exported, model_of

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

NAN, INF = np.nan, np.inf
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def large(*values):
    return [pytest.param(value, marks=pytest.mark.large) for value in values]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def check(function, *inputs, axes=None):
    """Traces for the first of several single inputs, runs all, and gives the kinds of ONNX nodes."""
    graph = mg.Graph.trace(function, mg.tensor(inputs[0]), input_names=["x"], dynamic_axes={"x": axes or []})
    session = exported(graph)
    for x in inputs:
        assert_agrees(session, [x], function(mg.tensor(x)))
    return {node.op_type for node in model_of(graph).graph.node}


def check_pairs(function, values, dtype):
    a, b = np.meshgrid(*[np.array(values, dtype)] * 2)
    assert_agrees(exported(mg.Graph.trace(function, a, b)), [a, b], function(mg.tensor(a), mg.tensor(b)))


def test_mlp():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)).eval()
    assert check(model, normal(2, 6), normal(5, 6), normal(0, 6), axes=[0]) == {"Gemm", "Relu"}


def test_cnn_with_batch_norm():
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(
        *layers, nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 3)
    )
    model(normal(4, 2, 8, 8) + 1)
    kinds = check(model.eval(), *[normal(batch, 2, 8, 8) for batch in (2, 5, 1, 0)], axes=[0])
    assert kinds >= {"Conv", "BatchNormalization", "MaxPool", "ConvTranspose", "AveragePool", "Gemm"}


@pytest.mark.parametrize("dtype", ["float32", *large("float64")])
def test_images_of_any_size(dtype):
    layers = [nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.MaxPool2d(3, 2, 1), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)]
    model = nn.Sequential(*layers, nn.GroupNorm(1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()).astype(dtype)
    images = [normal(*shape).astype(dtype) for shape in [(2, 2, 12, 16), (3, 2, 9, 23)]]
    check(lambda x: (model(x), model[:3](x)), *images, axes=[0, 2, 3])


RESIZING = {
    "reflect": lambda x: F.pad(x, (2, 1, 0, 1), "reflect"),
    "replicate": lambda x: F.pad(x, (2, 1, 5, 0), "replicate"),
    "circular": lambda x: F.pad(x, (1, 2, 1, 1), "circular"),
    "to a multiple": lambda x: F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4)),
    "by a list": lambda x: mg.pad(x, [(0, 0), (0, 0), [1, x.shape[3]], (0, 0)], "symmetric"),
    "max with ceil_mode": nn.MaxPool2d(2, 3, 1, ceil_mode=True),
    "mean with ceil_mode": nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "thrice": nn.Upsample(scale_factor=(1, 3)),
    "by a fraction": nn.Upsample(scale_factor=(0.5, 1.5)),
    "align_corners": nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    "to the traced size": nn.Upsample(size=6, mode="bilinear"),
    "and back": lambda x: x + F.interpolate(F.avg_pool2d(x, 2), x.shape[2:]),
}


@pytest.mark.parametrize("with_gradient", [False, *large(True)])
@pytest.mark.parametrize("resize", RESIZING.values(), ids=RESIZING)
def test_padding_pooling_and_resampling_take_any_height_and_width(resize, with_gradient):
    function = mg.grad(lambda x: mg.sin(resize(x)).sum()) if with_gradient else resize
    images = [normal(2, 1, *sizes) for sizes in [(6, 8), (7, 5), (2, 3)]]
    check(function, *images, axes=[2, 3])
    graph = mg.Graph.trace(function, images[0], input_names=["x"], dynamic_axes={"x": [2, 3]})
    for x in images:
        np.testing.assert_array_equal(graph.run(x)["output"], function(mg.tensor(x)).numpy(), strict=True)


def test_gpt():
    model = example("char_gpt").GPT(11, 8, 16, 2, 2).eval()
    codes = [np.random.default_rng(0).integers(11, size=shape) for shape in [(2, 6), (5, 6), (1, 8), (3, 1)]]
    assert check(model, *codes, axes=[0, 1]) >= {"Softmax", "LayerNormalization"}


@pytest.mark.parametrize(
    ("make", "options", "kind"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}, "LSTM"),
        (nn.LSTM, {"bias": False}, "LSTM"),
        (nn.GRU, {"bidirectional": True}, "GRU"),
        (nn.RNN, {"nonlinearity": "relu"}, "RNN"),
        (nn.LSTM, {"proj_size": 2, "bidirectional": True}, "Scan"),
        (nn.GRU, {"dtype": "float64"}, "Scan"),
    ],
)
def test_recurrent_layers_take_any_length(make, options, kind):
    layer = make(3, 4, **options)

    def function(x):
        out, states = layer(x)
        return out, *(states if make is nn.LSTM else [states])

    shapes = [(5, 2, 3), (3, 7, 3), (1, 1, 3), (0, 2, 3) if layer.batch_first else (2, 0, 3)]
    assert kind in check(function, *[normal(*shape).astype(options.get("dtype", "f")) for shape in shapes], axes=[0, 1])


def test_gradients_through_a_loop():
    layer = nn.LSTM(3, 4)
    check(mg.grad(lambda x: layer(x)[0].sum()), normal(5, 2, 3), normal(5, 4, 3), axes=[1])


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint64", *large("float16", "int64", "uint8", "bool")])
def test_order_with_ties_and_extremes(dtype):
    kind = np.dtype(dtype).kind
    values = [NAN, -NAN, INF, -INF, 0.0, -0.0, 2, 1] if kind == "f" else [0, 1]
    values += [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1] if kind in "iu" else []
    rows = np.random.default_rng(0).choice(np.array(values, dtype), (7, 40))

    def function(x):
        ranked = [mg.argsort(x), mg.argsort(x, axis=0, descending=True), *mg.sort(x), *mg.topk(x, 5), *mg.topk(x, 0)]
        found = [mg.searchsorted(mg.sort(x.ravel()).values, x), *mg.unique(x, return_index=True, return_counts=True)]
        scanned = [mg.cummax(x, axis=0), mg.cummin(x, axis=1)]
        return *ranked, *found, *scanned, *[f(x[:, :3], axis=1) for f in (mg.max, mg.min, mg.argmax, mg.argmin)]

    check(function, rows[:2], rows, rows[:0], axes=[0])


def test_cumsum_and_indexing():
    bounds = [None, -9, -2, 0, 1, 9]
    slices = [slice(start, stop, step) for start in bounds for stop in bounds for step in (2, -1, -2)]

    def function(x):
        y = x.copy()
        y[:, [1, 1, -1]] = x[:, :3] * 2
        picked = [x[-1], x[x > 0], x[:, None, [3, 0]], x[0, ::-1], x[mg.arange(x.shape[0]), x.argmax(axis=1)]]
        return y, mg.cumsum(x, axis=0, reverse=True), mg.cumsum(x), *picked, mg.concatenate([x[s] for s in slices])

    check(function, normal(3, 4), normal(6, 4), normal(1, 4), axes=[0])


def test_k_as_an_input():
    session = exported(mg.Graph.trace(lambda x, k: tuple(mg.topk(x, k)), normal(2, 5), mg.tensor(2)))
    for k in (0, 1, 5):
        assert_agrees(session, [normal(2, 5), k], mg.topk(normal(2, 5), k))


def test_sizes_as_numbers():
    def function(x):
        n = x.shape[0]
        return x.reshape(n * 2, -1) / n**0.5, x[: (n - 5) // 2] * (n % 4), x.mean(), x * x[x > 0].shape[0]

    check(function, normal(3, 4), normal(10, 4), axes=[0])


@pytest.mark.parametrize("dtype", ["int8", "uint32", "uint64", *large("int32", "int64", "uint8")])
def test_integer_arithmetic(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max

    def function(a, b):
        reduced = [a.sum(axis=1), a.prod(axis=0), mg.cumsum(a, axis=1), a @ b]
        reduced += [f(x, axis) for f in (mg.max, mg.min, mg.argmax) for x in (a, b) for axis in (0, 1)]
        return (
            a // b,
            a % b,
            a * b,
            a << b,
            a >> b,
            ~a,
            -a,
            a < b,
            mg.maximum(a, b),
            mg.sign(a),
            a ** (b & 63),
            *reduced,
        )

    check_pairs(function, [low, high, 0, 1, 2, 7, 33, 64, *([-1, -2, -7] if low else [])], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values(dtype):
    unary = "relu sign rint trunc sigmoid tanh log1p expm1 exp2 sinh cosh arcsin arccos arctan arcsinh arccosh arctanh"
    unary += " erf erfc erfinv gammaln isfinite gelu silu softplus"
    binary = "maximum minimum floor_divide remainder power hypot arctan2 copysign logaddexp"

    def function(a, b):
        pairs = mg.stack([a, b], axis=-1)
        return (
            *[(getattr(mg, name, None) or getattr(F, name))(a) for name in unary.split()],
            *[getattr(mg, name)(a, b) for name in binary.split()],
            *[F.softmax(pairs, axis=-1), F.log_softmax(pairs, axis=-1), F.max_pool1d(pairs, 2)],
        )

    check_pairs(function, [NAN, INF, -INF, 0.0, -0.0, 1e-20, 0.5, -1, 1, 2.5, -7, 1e30], dtype)


def test_long_sums_and_large_means():
    check(lambda x: (mg.cumsum(x, axis=0)[-1], x.sum(axis=0), x.mean()), np.full((200_000, 2), 0.1, "float32"))
    check(lambda x: F.layer_norm(x, [3]), np.array([[30000, 30001, 30002]], "float32"))


def test_the_tail_of_sigmoid():
    check(lambda x: mg.log(mg.sigmoid(x)), np.float32([-60, -17]))


def test_checks_still_fail():
    session = exported(mg.Graph.trace(nn.Embedding(3, 2), mg.tensor([0]), input_names=["x"]))
    with pytest.raises(Exception, match="check_of_sizes_and_values"):
        session.run(None, {"x": np.array([-1])})


def test_axes_that_share_a_name_must_be_equal():
    graph = mg.Graph()
    graph.add_output("y", graph.input("a", ["n"]) + graph.input("b", ["n"]))
    session, ones = exported(graph), np.ones(3, "float32")
    assert_agrees(session, [ones, ones], mg.full(3, 2.0))
    with pytest.raises(Exception, match="check_of_sizes_and_values"):
        session.run(None, {"a": ones[:1], "b": ones})


def test_names_and_dynamic_axes_are_kept():
    graph = mg.Graph()
    x, unused = graph.input("x: 0\n", ["batch", 3]), graph.input("constant", [None], "int8")
    hidden = mg.exp(x + 1)
    hidden.name = "größe"
    y = hidden.reshape(-1)
    for name, value in {"add": y, "again": y, "same": x, "constant": unused, "fixed": graph.constant([1])}.items():
        graph.add_output(name, value)
    model = model_of(graph).graph

    def declared(values):
        return {x.name: [size.dim_param or size.dim_value for size in x.type.tensor_type.shape.dim] for x in values}

    assert declared(model.input) == {"x: 0\n": ["batch", 3], "constant": ["constant_0"]}
    outputs = {"add": ["3 * batch"], "again": ["3 * batch"], "same": ["batch", 3], "constant": ["constant_0"]}
    assert declared(model.output) == outputs | {"fixed": [1]}
    assert "größe" in [node.output[0] for node in model.node]
    graph.add_output("x: 0\n", y)
    with pytest.raises(ValueError, match="cannot both be named"):
        model_of(graph)


def test_a_broadcast_constant_stays_small():
    graph = mg.Graph.trace(lambda x: x + mg.broadcast_to(mg.arange(3.0), (10**5, 3)), normal(3))
    assert model_of(graph).ByteSize() < 1000


class Double(mg.Op):
    inline = False

    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("function", "name"), [(Double(), "Double"), (mg.linalg.inv, "inv"), (F.dropout, "random_state")]
)
def test_an_op_without_a_form_is_named_and_the_file_is_left_alone(function, name, tmp_path):
    graph = mg.Graph.trace(lambda x: (x + 1, function(x)), normal(2, 2), output_names=["good", "bad"])
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(NotImplementedError, match=f"the op {name} has no ONNX form"):
        graph.to_onnx(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    graph.remove_output("bad")
    graph.to_onnx(path)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Add"]


def test_exporting_leaves_the_graph_as_it_was():
    graph = mg.Graph.trace(lambda x: x.var(axis=0), normal(3, 2), dynamic_axes={"x": [0]})
    before = repr(graph)
    assert model_of(graph) == model_of(graph)
    assert repr(graph) == before


def test_a_missing_package_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        mg.Graph.trace(mg.exp, normal(2)).to_onnx(tmp_path / "model.onnx")


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["export.py", "--steps", "20", "--folder", str(tmp_path)])
    example("export").main()
    assert "ONNX Runtime agrees" in capsys.readouterr().out
    assert [x.name for x in onnx.load(tmp_path / "digits.onnx").graph.output] == ["probabilities", "best"]
    assert "batch_norm" in repr(mg.Graph.load(tmp_path / "digits.graph"))
    assert "convolution" in (tmp_path / "digits.dot").read_text()
