"""Graph files: what they keep, the format, and what loading refuses."""

import contextlib
import copy
import functools
import gzip
import io
import json
import operator
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from op_cases import CASES, control

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.compiler.schedule.bounds import check_bounds
from minigrad.compiler.schedule.plan import Plan, fresh
from minigrad.core.graph import as_tuple
from minigrad.files import container
from minigrad.graph.file import BUILT_IN_OPS, settings_of

SAMPLES = Path(__file__).parents[1] / "samples"
X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


class Scale(mg.Op):
    factor: float = 2.0
    note: object = None

    def forward(self, x, shift=0):
        return np.asarray(x) * self.factor + shift

    def backward(self, grad, out, x, shift=0):
        return np.asarray(grad) * self.factor, None


def saved(graph):
    graph.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def reloaded(graph, **options):
    return mg.Graph.load(saved(graph), **options)


def contents(graph):
    return container.read(saved(graph), lambda contents: (json.loads(contents.document), contents.arrays))


def signed(document, arrays):
    container.write(file := io.BytesIO(), "graph", document, arrays)
    return io.BytesIO(file.getvalue())


def bits(results):
    return [(y.dtype, y.shape, y.tobytes()) for y in map(np.asarray, results)]


def sample(x, k):
    """What tests/samples/graph-1.safetensors holds. The file must never be written again."""
    y = F.softmax(x @ mg.tensor([[1.0, 0.0, 2.0], [0.0, -1.0, 0.5]]).T, -1).reshape(2 * x.shape[0])
    return {
        "top": mg.topk(y, k).values,
        "padded": mg.pad(x[..., ::-2], 1, constant_values=-np.inf),
        "codes": x.astype(mg.qint4(0.5)),
        "positive": Scale(3.0)(x[x > 0], 1),
    }


def test_a_file_of_version_1_still_loads():
    graph, x = mg.Graph.load(SAMPLES / "graph-1.safetensors", ops=[Scale]), np.concatenate([X, -X / 2])
    results = graph.run(x=x, k=3)
    for name, expected in sample(mg.tensor(x), 3).items():
        np.testing.assert_allclose(results[name], expected.numpy(), rtol=1e-6)


def test_the_ops_of_version_1_keep_their_meaning():
    """By name: a graph file, its inputs and what the first release gave. This must never be written again either."""
    with gzip.open(SAMPLES / "graph-1-every-op.safetensors.gz") as archive:
        samples = mg.load(archive)
    for name, (file, inputs, expected) in samples.items():
        mg.random.seed(0)
        results = mg.Graph.load(io.BytesIO(file.tobytes())).run(*inputs)
        for result, wanted in zip(results.values(), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-9, err_msg=name, strict=True)


def test_the_names_of_ops_and_settings_are_part_of_the_format():
    """No line may change or go, since old files would no longer load. A new op needs none."""
    lines = [" ".join([name, *settings_of(kind)]) for name, kind in sorted(BUILT_IN_OPS.items())]
    assert set((SAMPLES / "graph-1-ops.txt").read_text().splitlines()) - set(lines) == set()


def test_a_fresh_process_that_loads_a_graph_knows_every_op():
    script = """
import pkgutil, minigrad as mg
mg.Graph
known = set(mg.core.op.BUILT_IN_OPS)
for module in pkgutil.walk_packages(mg.ops.__path__, "minigrad.ops."):
    __import__(module.name)
assert known == set(mg.core.op.BUILT_IN_OPS)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_model_keeps_its_names_sizes_and_bits_and_saves_the_same_again(tmp_path):
    layers = mg.nn.Conv2d(1, 2, 3), mg.nn.BatchNorm2d(2), mg.nn.MaxPool2d(2), mg.nn.Flatten(), mg.nn.Linear(8, 3)
    model = mg.nn.Sequential(*layers).eval()
    graph = mg.Graph.trace(model, mg.ones((2, 1, 6, 6)), input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    graph.save(tmp_path / "model")
    loaded, x = mg.Graph.load(tmp_path / "model"), mg.random.normal(size=(5, 1, 6, 6))
    assert repr(loaded) == repr(graph)
    assert bits(loaded.run(x).values()) == bits([model(x).numpy()])
    assert saved(loaded).getvalue() == (tmp_path / "model").read_bytes()
    loaded.add_output("flat", loaded.inputs["x"].reshape(-1))
    loaded.optimize(fold_norms=True)
    assert reloaded(loaded).run(x)["flat"].shape == (180,)


@pytest.mark.parametrize(
    "dtype", [mg.bfloat16, "complex128", mg.intb1, mg.intb4, mg.quint4(0.25, 3), mg.qint32(1e-3)], ids=str
)
def test_small_types_survive_as_inputs_constants_and_settings(dtype):
    x = mg.tensor([1.0, -1.0, 1.0]).astype(dtype)
    constant = x[::-1][:2]

    def function(x, y):
        return (
            mg.concatenate([x[1:], constant]),
            y.astype(dtype),
            x.astype("complex128" if dtype == "complex128" else "float32"),
        )

    arguments = x, mg.tensor([-1.0, 1.0])
    graph = reloaded(mg.Graph.trace(function, *arguments))
    assert [y.dtype for y in graph.outputs.values()] == [y.dtype for y in function(*arguments)]
    assert bits(graph.run(*arguments).values()) == bits([y.numpy() for y in function(*arguments)])


def test_constants_keep_the_order_of_their_axes_and_stay_broadcast():
    turned, wide = mg.random.normal(size=(40, 30)).T, mg.broadcast_to(mg.arange(3.0), (10**7, 3))
    graph = mg.Graph.trace(lambda x: (x @ turned, wide + x[0, :3]), mg.ones((1, 30)))
    assert len(saved(graph).getvalue()) < 10_000
    strides = [x.content.strides for x in reloaded(graph)._form.values() if x.is_constant]
    assert strides == [(4, 120), (0, 4)]


def test_a_graph_draws_anew_on_each_run():
    graph = reloaded(mg.Graph.trace(F.dropout, mg.ones(50)))
    mg.random.seed(0)
    expected = [F.dropout(mg.ones(50)).numpy() for _ in range(2)]
    mg.random.seed(0)
    assert bits([graph.run(mg.ones(50))["output"] for _ in range(2)]) == bits(expected)


def test_custom_ops_come_from_the_caller_with_their_settings_and_gradients():
    note = [None, {"a": (1, 2**70), 3: -np.inf}, np.nan, 1j, np.float16(2), np.dtype("int8"), mg.qint8(0.5), "\ud800"]
    graph = mg.Graph.trace(mg.value_and_grad(lambda x: Scale(3.0, (note, np.float32))(x, 1).sum()), X)
    loaded = reloaded(graph, ops=[Scale])
    assert repr(loaded) == repr(graph)
    assert [y.tolist() for y in loaded.run(X).values()] == [15, [[3] * 3] * 2]
    with pytest.raises(mg.FileFormatError, match=r"needs the custom op Scale; pass its class, as in ops=\[Scale\]"):
        reloaded(graph)
    with pytest.raises(TypeError, match=r"subclasses of mg\.Op"):
        reloaded(graph, ops=[Scale()])


def test_a_setting_that_a_file_lacks_has_its_default():
    graph, fields = mg.Graph.trace(Scale(3.0), X), {"__annotations__": {"spare": int}}
    assert "spare=7" in repr(reloaded(graph, ops=[type("Scale", (Scale,), fields | {"spare": 7})]))
    with pytest.raises(mg.FileFormatError, match="should have the entries factor, note, spare"):
        reloaded(graph, ops=[type("Scale", (Scale,), fields)])


class WithState(Scale):
    def __init__(self):
        self.table = [1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Scale(note=print), "Scale.note: a builtin_function_or_method is not plain data"),
        (Scale(note=X), "Scale.note: a ndarray is not plain data"),
        (WithState(), "WithState.table: declare it as a setting"),
        (lambda x: type("Scale", (Scale,), {})()(Scale()(x)), "both named Scale"),
    ],
)
def test_what_is_not_data_is_refused_before_writing(function, message, tmp_path):
    with pytest.raises(TypeError, match=message):
        mg.Graph.trace(function, X).save(tmp_path / "graph")
    assert not os.listdir(tmp_path)
    assert "graph" in mg.testing.check_op(Scale(note=print), X, 0).skipped


def test_each_loader_names_the_other():
    mg.save({"x": X}, file := io.BytesIO())
    with pytest.raises(mg.FileFormatError, match=r"mg\.load opens"):
        mg.Graph.load(io.BytesIO(file.getvalue()))
    with pytest.raises(mg.FileFormatError, match=r"mg\.Graph\.load"):
        mg.load(saved(mg.Graph()))


def result(*shape, dtype="float32"):
    return [{"name": "y", "dtype": dtype, "shape": list(shape)}]


def size(expression):
    return {"size": expression}


WINDOW = {"size": [2], "stride": [1], "dilation": [1]}


@pytest.mark.parametrize(
    ("op", "settings", "inputs", "results", "message"),
    [
        ("os.system", {}, [0], result(2, 3), "unknown op 'os.system'"),
        ("elementwise", {}, [0], result(2, 3), "unknown op"),
        ("exp", {}, [4], result(2, 3), "refers to value 4"),
        ("exp", {}, [-1], result(2, 3), "refers to value -1"),
        ("exp", {}, [0, 0], result(2, 3), "operands of types"),  # NumPy would write into the second
        ("exp", {}, [1], result(2, dtype="int64"), "operands of another type"),
        ("exp", {"forward": 1}, [0], result(2, 3), "should have the entries"),
        ("exp", {}, [0], result(2, 4), r"gives float32\[2, 3\], not float32\[2, 4\]"),
        ("exp", {}, [0], result(2, 3, dtype="object"), "type 'object' is unknown"),
        ("exp", {}, [3], result(size(["+", "n", 1]), 3), "it gives"),
        ("exp", {}, [3], result(size(["+", "m", 1]), 3), "no shape before it has the size 'm'"),
        ("exp", {}, [3], result(size(["**", "n", 10**9]), 3), "more than 32 factors"),
        ("require", {"holds": size(["<", 1, 2]), "message": ""}, [], result(dtype="bool"), "no name in it"),
        ("exp", {}, [3, 3], result(size(["//", 1, ["*", 0, "n"]]), 3), "by zero"),
        ("exp", {}, [3, 3], result(size(["*", -1, "n"]), 3), "operands of types"),  # no size fits, yet this is seen
        ("add", {}, [0, 1], result(2, 3), "operands of types"),
        ("matmul", {}, [0, 2], result(2, 3), "matrices"),
        ("transpose", {"axes": [1, 1]}, [0], result(3, 3), "each axis once"),
        ("sum", {"axes": [-1], "keepdims": False}, [0], result(2, 3), "axes that exist"),
        ("sum", {"axes": [0], "keepdims": "no"}, [0], result(1, 3), "keepdims cannot be 'no'"),
        ("reshape", {"shape": [-2, -3]}, [0], result(2, 3), "out of range"),
        ("broadcast_to", {"shape": [2**40, 2**40, 3]}, [2], result(2**40, 2**40, 3), r"2\*\*48 elements"),
        ("argsort", {"axis": 1, "descending": True, "count": 4}, [0], result(2, 4, dtype="int64"), "a count within"),
        ("slice", {"key": ["array"]}, [0, 1], result(2, 3), "without arrays"),
        ("assign", {"key": [0], "in_place": True}, [0, 2], result(2, 3), "should have the entries key"),
        ("add_at", {"keys": [[0]]}, [0, 0], result(2, 3), "values that fit"),
        ("pad", {"widths": [[-1, 0], [0, 0]], "fill": 0}, [0], result(1, 3), "out of range"),
        ("unfold", WINDOW | {"dilation": [-1]}, [0], result(2, 4, 2), "out of range"),
        ("fold", WINDOW | {"spatial": [9]}, [0], result(9), "windows that fit"),
        ("affine", {}, [0, 0, 2], result(2, 2), "do not broadcast"),
    ],
)
def test_a_wrong_node_is_refused(op, settings, inputs, results, message):
    graph = mg.Graph()
    graph.input("matrix", [2, 3]), graph.input("indices", [2], "int64"), graph.input("row", [3])
    graph.input("rows", ["n", 3])
    document, arrays = contents(graph)
    document["nodes"].append({"op": op, "settings": settings, "inputs": inputs, "results": results})
    with pytest.raises(mg.FileFormatError, match=message):
        mg.Graph.load(signed(document, arrays))


@pytest.mark.parametrize("is_in_a_body", [False, True])
@pytest.mark.parametrize(
    ("op", "shapes", "dtype", "message"),
    [
        *[(op, [(3, 4)], "float32", "square") for op in ("cholesky", "inv", "det", "slogdet", "cofactors", "expm")],
        ("cholesky", [(4, 3)], "float32", "square"),
        ("solve", [(3, 4), (3, 4)], "float32", "square"),
        ("solve", [(4, 4), (3, 4)], "float32", "a right side with the rows"),
        ("solve", [(3, 3), (4, 3)], "float32", "a right side with the rows"),
        ("inv", [(3, 3)], "int32", "float32 or wider"),
    ],
)
def test_matrices_that_native_code_would_overrun_are_refused(op, shapes, dtype, message, is_in_a_body):
    inputs = [result(*shape, dtype=dtype)[0] | {"name": f"x{at}"} for at, shape in enumerate(shapes)]
    numbers, results = list(range(len(shapes))), result(*shapes[-1], dtype=dtype)

    def graph_of(op, settings, results):
        node = {"op": op, "settings": settings, "inputs": numbers, "results": results}
        return {"inputs": inputs, "constants": [], "nodes": [node], "outputs": [{"name": "y", "value": len(inputs)}]}

    document = graph_of(op, {}, results)
    if is_in_a_body:
        loop = {"body": {"graph": document}, "carries": 0, "sequences": 0, "length": 2, "reverse": False}
        document = graph_of("scan", loop, result(2, *shapes[-1], dtype=dtype))
    with pytest.raises(mg.FileFormatError, match=message):
        mg.Graph.load(signed(document, {}))


def with_loops(x):
    """Its nodes are a scan, a while loop and a branch, with a few others between."""
    h, ys = mg.scan(lambda h, pair: (h * pair[0] + pair[1], h), mg.ones(3), (x, x))
    h = mg.while_loop(lambda h: h.sum() > 1, lambda h: h / 2, h, max_steps=9)
    return mg.cond(h[0] > 0, mg.sin, mg.cos, ys)


@pytest.mark.parametrize(
    ("op", "path", "new", "message"),
    [
        ("scan", "settings carries", 2, "operands that its|counts of carries"),
        ("scan", "settings carries", -1, "counts of carries"),
        ("scan", "settings sequences", 1, "the operands that its body takes"),
        ("scan", "settings sequences", 0, "either sequences or a length"),
        ("scan", "settings length", 2, "either sequences or a length"),
        ("scan", "settings body", None, "its body cannot be None"),
        ("scan", "inputs 2", 1, "sequences of one length"),
        ("scan", "results 1 shape 0", 3, "it gives"),
        ("scan", "settings body graph inputs 1 shape 0", 4, "the operands that its body takes"),
        ("scan", "settings body graph inputs 1 shape 0", size("m"), "no shape before it has the size 'm'"),
        ("scan", "settings body graph nodes 1 results 0 shape 0", 4, "carries that keep their shapes"),
        ("scan", "settings body graph nodes 1 results 0 dtype", "int32", "carries that keep their shapes"),
        ("scan", "settings body graph nodes 0 results 0 shape 0", 1, "in its body, node 0, multiply .* it gives"),
        ("scan", "settings body graph nodes 0 inputs 0", 7, "refers to value 7"),
        ("scan", "settings body graph outputs", [], "carries that keep their shapes"),
        ("while", "settings max_steps", -1, "max_steps of -1 is out of range"),
        ("while", "settings max_steps", 2**64, "out of range"),
        ("while", "settings body graph outputs 2 value", 0, "one boolean as its last carry"),
        ("while", "settings body graph outputs", [], "one boolean as its last carry"),
        ("cond", "inputs 0", 2, "one boolean to choose by"),
        ("cond", "inputs 0", 0, "operands of types"),
        ("cond", "settings if_false graph inputs 0 shape 0", 3, "the operands that its body takes"),
        ("cond", "settings if_false graph nodes 0 results 0 shape 0", 3, "branches that give the same"),
        ("cond", "settings if_false graph outputs 1 value", 0, "branches that give the same"),
    ],
)
def test_a_wrong_loop_or_branch_is_refused(op, path, new, message):
    graph = mg.Graph.trace(lambda x, longer, mask: with_loops(x), X, mg.ones((5, 3)), X > 0)
    document, arrays = contents(graph)
    *keys, last = [int(key) if key.isdigit() else key for key in path.split()]
    node = next(node for node in document["nodes"] if node["op"] == op)
    functools.reduce(operator.getitem, keys, node)[last] = new
    with pytest.raises(mg.FileFormatError, match=message):
        mg.Graph.load(signed(document, arrays))


@pytest.mark.parametrize("function", [Scale(), lambda x: x[x > 0].sum() + x], ids=["called back", "sized by data"])
def test_a_body_holds_only_what_tracing_would_put_there(function):
    document, arrays = contents(mg.Graph.trace(lambda x: mg.scan(lambda h, _: (-h, None), x, length=2), X))
    inner, more = contents(mg.Graph.trace(function, X))
    document["nodes"][0]["settings"]["body"]["graph"] = json.loads(json.dumps(inner).replace('{"size": "n"}', "3"))
    with pytest.raises(mg.FileFormatError, match=r"needs (to be compiled|sizes that do not depend on the data)"):
        mg.Graph.load(signed(document, arrays | more), ops=[Scale])


def test_nesting_has_a_limit_and_takes_no_exponential_time():
    def nest(depth, x):
        return mg.scan(lambda h, _: (nest(depth - 1, h), None), x, length=9)[0] if depth else -x

    def traced(depth):
        return mg.Graph.trace(lambda x: nest(depth, x), X, dynamic_axes={"x": [0]})

    document, arrays = contents(reloaded(traced(16)))
    with pytest.raises(ValueError, match=r"cannot save .* nested past 16 levels"):
        saved(traced(17))
    document["nodes"][0]["settings"]["body"]["graph"] = copy.deepcopy(document)
    with pytest.raises(mg.FileFormatError, match="nested past 16 levels"):
        mg.Graph.load(signed(document, arrays))


def test_sizes_that_only_a_run_knows_are_verified_before_compiling():
    graph = mg.Graph()
    graph.add_output("y", mg.argsort(graph.input("x", ["n"])))
    document, arrays = contents(graph)
    document["nodes"][0]["settings"]["count"], document["nodes"][0]["results"][0]["shape"] = 9, [9]
    with pytest.raises(ValueError, match="count within"):
        mg.jit(mg.Graph.load(signed(document, arrays)))(mg.ones(4))


@pytest.mark.parametrize("is_in_a_custom_op", [False, True])
def test_so_are_those_in_a_body(is_in_a_custom_op):
    class Ranks(mg.Op):
        def forward(self, x):
            return mg.argsort(x).sum()

    def function(x):
        return mg.cond(x.sum() > 0, Ranks() if is_in_a_custom_op else lambda x: mg.argsort(x).sum(), lambda x: 0, x)

    document, arrays = contents(mg.Graph.trace(function, mg.ones(4), dynamic_axes={"x": [0]}))
    node = next(holder for holder, key in places(document) if holder[key] == "argsort")
    node["settings"]["count"], node["results"][0]["shape"] = 9, [9]
    with pytest.raises(ValueError, match="count within"):
        mg.jit(mg.Graph.load(signed(document, arrays), ops=[Ranks]))(mg.ones(4))


def test_the_compiler_checks_the_bounds_of_its_own_plan():
    plan, x = Plan(tuning=None), fresh((2, 3), X.dtype)
    plan.copy(x.along(1, (None, None, -1)))
    check_bounds(plan.items)
    plan.copy(x.transpose((0, 0)))
    plan.copy(x._replace(offset=1))
    with pytest.raises(RuntimeError, match="outside its memory"):
        check_bounds(plan.items)


# Mutated files


def valid_file(case, dynamic):
    def function(*tensors):
        results = case.function(*tensors)
        results = list(results) if isinstance(results, tuple) else [results]
        recorded = [y.sum() for y in results if y.requires_grad]
        return results, mg.gradients(recorded, [x for x in tensors if x.requires_grad], zeros=True)

    dtype = {"f": "float32", "i": "int64", "b": "bool"}[case.kinds[0]]
    tensors = [mg.tensor(x, requires_grad=x.dtype.kind == "f") for x in case.arrays(dtype)]
    names = [f"x{at}" for at in range(len(tensors))]
    try:
        axes = {"x0": [0]} if dynamic else {}
        graph = mg.Graph.trace(function, *tensors, input_names=names, dynamic_axes=axes)
    except (TypeError, ValueError):
        assert dynamic
        return valid_file(case, False)
    return *contents(graph), [x.numpy() for x in tensors]


def places(code):
    for key in code if isinstance(code, dict) else range(len(code)) if isinstance(code, list) else ():
        if key != "name":
            yield code, key
            yield from places(code[key])


ODD = [None, True, False, 0.5, -1, 2**31, 2**62, 2**64, "", "array", "...", [], [0], [None, None, -1], {}, size("x0_0")]
TYPES = ["bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64", "complex64", "intb2"]


def mutate(document, rng):
    """Mostly small changes to one node, since those come nearest to getting through."""
    nodes = [holder for holder, key in places(document) if key == "settings"]  # those in bodies too
    node = rng.choice(nodes or [document])
    part = rng.choice([document, node, node, *[node.get("settings") or node] * 4])
    holder, key = rng.choice(list(places(part)))
    old = holder[key]
    if rng.random() < 0.1:
        holder[key] = copy.deepcopy(rng.choice(ODD))
    elif key == "op":
        alike = [name for name, kind in BUILT_IN_OPS.items() if settings_of(kind) == list(holder["settings"])]
        holder[key] = rng.choice(sorted(alike))
    elif type(old) is bool:
        holder[key] = not old
    elif type(old) is int:
        holder[key] = rng.choice([old + 1, old - 1, old + 2, old - 2, -old - 1, 0, 2 * old])
    elif type(old) is list and old:
        holder[key] = rng.choice([old[::-1], old[1:], old[:-1], [*old, old[-1]], [old[-1], *old[1:]]])
    else:
        holder[key] = rng.choice(TYPES if key == "dtype" else [1, *ODD])


def cover_up(document, valid, arrays):
    """End the graph at the changed node, and claim for it the results that its shape rule gives."""
    with contextlib.suppress(Exception), mock.patch("minigrad.graph.file._verify"):
        at = next(at for at, node in enumerate(document["nodes"]) if node != valid["nodes"][at])
        op, inputs, _ = mg.Graph.load(signed(document, arrays))._form.nodes[at]
        specs = as_tuple(op.infer(*inputs))
        claimed = [result(*map(int, x.shape), dtype=x.dtype.name)[0] for x in specs]
        nodes = document["nodes"] = [*document["nodes"][:at], document["nodes"][at] | {"results": claimed}]
        count = len(document["inputs"] + document["constants"]) + sum(len(node["results"]) for node in nodes)
        document["outputs"] = [{"name": str(back), "value": count - 1 - back} for back in range(len(specs))]


def ends_soon(document, valid):
    """A valid file may loop for ever."""

    def bodies(document):
        return [node["settings"]["body"] for node in document["nodes"] if node["op"] == "while"]

    lengths = [holder[key] for holder, key in places(document) if key in ("length", "max_steps")]
    return bodies(document) == bodies(valid) and all(type(n) is not int or n < 1000 for n in lengths)


RUN_SURVIVORS = """
import sys, warnings, io, numpy as np, minigrad as mg
warnings.simplefilter("ignore")
ran = 0
for number, (file, inputs) in enumerate(mg.load(sys.argv[1])):
    print(number, end=" ", flush=True)
    graph, before = mg.Graph.load(io.BytesIO(file.tobytes())), [x.tobytes() for x in inputs]
    outcomes = []
    for run in graph.run, mg.jit(graph):
        mg.random.seed(0)
        try:
            outcomes.append([(y.shape, y.dtype) for y in run(*inputs).values()])
        except (ValueError, IndexError, TypeError, MemoryError, ArithmeticError):
            pass
        except RuntimeError as error:
            assert "outside its memory" not in str(error) and not isinstance(error, mg.JitError), error
    assert before == [x.tobytes() for x in inputs]
    assert len(outcomes) < 2 or outcomes[0] == outcomes[1]
    ran += len(outcomes) == 2
assert ran
"""


@pytest.mark.parametrize("examples", [15, pytest.param(700, marks=pytest.mark.large)])
@pytest.mark.parametrize("cases", [CASES, control.CASES], ids=["any op", "loops"])
def test_mutated_files_are_refused_or_run_within_bounds(cases, examples, tmp_path):
    survivors, refusals, rng = {}, [], random.Random(0)
    for case in rng.choices([case for case in cases if case.inputs], k=examples):
        valid, arrays, inputs = valid_file(case, rng.random() < 0.5)
        for _ in range(5):
            mutate(document := copy.deepcopy(valid), rng)
            if rng.random() < 0.7:
                cover_up(document, valid, arrays)
            try:
                graph = mg.Graph.load(file := signed(document, arrays))
            except mg.FileFormatError as error:
                refusals.append(error)
                continue
            is_small = all(type(n) is not int or n < 1000 for x in graph._form.values() for n in x.shape)
            if is_small and document != valid and ends_soon(document, valid):
                survivors[json.dumps(document)] = np.frombuffer(file.getvalue(), np.uint8), inputs
    assert refusals
    mg.save(list(survivors.values()), tmp_path / "survivors")
    guarded = os.environ | {"MINIGRAD_CHECK_BUFFERS": "1"}
    subprocess.run([sys.executable, "-c", RUN_SURVIVORS, tmp_path / "survivors"], check=True, env=guarded)
