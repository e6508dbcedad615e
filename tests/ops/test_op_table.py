"""Every case of `op_cases`, crossed with every property."""

import inspect
import io
import operator
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from op_cases import CASES
from op_cases.makers import Data

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.core.op import Fused, Primitive, Spec
from minigrad.graph.file import BUILT_IN_OPS
from minigrad.ops.elementwise.family import Elementwise
from minigrad.tensors import aliases

TYPES = {"f": ["float32", "float64"], "i": ["int32", "int64"], "b": ["bool"]}
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in (("", mg), ("", F), ("linalg.", mg.linalg), ("fft.", mg.fft))
    for name in module.__all__
}
OPS = BUILT_IN_OPS
REFUSALS = (ValueError, IndexError, TypeError)


def each(condition=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(condition, CASES)), ids=lambda case: case.name)


def each_function(condition):
    """The cases of a function together, for properties that need compiling, which has a high fixed cost."""
    groups = {}
    for case in filter(condition, CASES):
        groups.setdefault(case.name.split()[0], []).append(case)
    return pytest.mark.parametrize("cases", groups.values(), ids=groups)


def every(stride, condition):
    """Every case, but only one in `stride` outside the large tests."""
    cases = filter(condition, CASES)
    marked = [pytest.param(case, marks=pytest.mark.large if at % stride else ()) for at, case in enumerate(cases)]
    return pytest.mark.parametrize("case", marked, ids=lambda case: case.name)


def each_function_once(condition=lambda case: True):
    """Every case, but only the last of each function, which has the most options, outside the large tests."""
    cases = list(filter(condition, CASES))
    last = {case.name.split()[0]: case for case in cases}
    marked = [pytest.param(x, marks=() if last[x.name.split()[0]] is x else pytest.mark.large) for x in cases]
    return pytest.mark.parametrize("case", marked, ids=lambda case: case.name)


def types(case):
    return [dtype for kind in case.kinds for dtype in TYPES[kind]]


def parts(result):
    return list(result) if isinstance(result, tuple) else [result]


def leaves(arrays, copy=None):
    return [mg.asarray(x, copy=copy).requires_grad_(x.dtype.kind == "f") for x in arrays]


def score(case, *tensors):
    """A scalar that is not linear in the results, so that second derivatives pass through each rule's `grad` too."""
    floats = [y for y in parts(case.function(*tensors)) if y.dtype.kind == "f"]
    return sum((mg.sin(y / (1 + abs(y))) * weights(y)).sum() for y in floats)


def weights(like):
    return np.cos(1 + np.arange(like.size)).reshape(like.shape).astype(like.dtype)


def gradients(y, tensors, **options):
    return mg.gradients(y, [x for x in tensors if x.dtype.kind == "f"], zeros=True, **options)


def outcome(case, *tensors):
    """The results, and then the gradients."""
    results = parts(case.function(*tensors))
    return [*results, *gradients(score(case, *tensors), tensors)] if case.differentiable else results


def assert_same(actual, expected, exact=True):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected):
        assert isinstance(a, mg.Tensor)
        a, b = a.numpy(), b.numpy() if isinstance(b, mg.Tensor) else b
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if exact or a.dtype.kind != "f":
            assert_array_equal(a, b)
        else:
            assert_allclose(a, b, rtol=100 * np.finfo(a.dtype).eps, atol=20 * np.finfo(a.dtype).eps)


def expected_results(case, arrays, dtype):
    """The reference's results. Where NumPy makes floats of integers, ours are float32."""
    with warnings.catch_warnings(action="ignore"):
        results = [np.asarray(y) for y in parts(case.reference(*[x.copy() for x in arrays]))]
    float_type = case.float_type or (dtype if arrays and dtype in TYPES["f"] else "float32")
    return [y.astype(float_type) if y.dtype.kind == "f" else y for y in results]


@each()
def test_values_and_types(case):
    for dtype in types(case):
        arrays = case.arrays(dtype)
        assert_same(parts(case.function(*leaves(arrays))), expected_results(case, arrays, dtype), exact=False)


@each(lambda case: case.inputs)
@pytest.mark.parametrize("form", ["empty", "0-d"])
@pytest.mark.sampled(2)
def test_small_inputs_work_or_fail_as_in_numpy(case, form):
    dtype = types(case)[0]
    arrays = case.arrays(dtype, form)
    try:
        expected = expected_results(case, arrays, dtype)
    except REFUSALS:
        with pytest.raises(REFUSALS):
            case.function(*leaves(arrays))
        return
    results = outcome(case, *leaves(arrays))
    assert_same(results[: len(expected)], expected, exact=False)
    if case.differentiable:
        floats = [(x.shape, x.dtype) for x in arrays if x.dtype.kind == "f"]
        assert [(grad.shape, grad.dtype) for grad in results[len(expected) :]] == floats


@each_function_once()
def test_only_float_results_of_differentiable_ops_are_recorded(case):
    results = parts(case.function(*leaves(case.arrays(types(case)[0]))))
    if case.differentiable:
        assert [y.requires_grad for y in results] == [y.dtype.kind == "f" for y in results]
    else:  # or a float is NaN, where a slope means nothing
        assert not any(y.requires_grad and not np.isnan(y.numpy()).any() for y in results)


def contract_type(case):
    return "float64" if "f" in case.kinds else types(case)[0]


@each_function_once(lambda case: case.inputs)
@pytest.mark.parametrize("mode", ["eager", pytest.param("jit", marks=pytest.mark.large)])
def test_check_op(case, mode, monkeypatch):
    if mode == "eager":  # `test_jit_equals_eager` and the test of saved graphs check the same for less
        for name in "jit", "graph":
            monkeypatch.setattr(f"minigrad.testing.contract._Contract.{name}", lambda contract: None)

    def without_derivatives(*tensors):
        return [
            (mg.nan_to_num(y.astype("float64"), nan=99) * 2**55).astype("int64") for y in parts(case.function(*tensors))
        ]

    arrays = case.arrays(contract_type(case))
    has_no_slope = case.name in ("tensor", "detach") or (not case.differentiable and np.isnan(arrays[0]).any())
    checked = mg.testing.check_op(without_derivatives if has_no_slope else case.function, *arrays)
    assert {"arguments untouched", "strided inputs", "vmap", "jit", "graph"} <= set(checked.passed)
    assert not case.differentiable or checked.skipped.keys() == {"values"}  # those have a test above


@each_function_once(lambda case: case.differentiable)
def test_create_graph_gives_the_same_bits(case):
    for dtype in ("float16", "float32", "float64"):
        tensors = leaves(case.arrays(dtype))
        y = score(case, *tensors)
        assert_same(gradients(y, tensors, create_graph=True), gradients(y, tensors))


@each_function_once(lambda case: case.inputs and "f" in case.kinds and case.fixed_size)
@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
@pytest.mark.sampled(2)
def test_16_bit_floats_keep_their_type_and_follow_float32(case, dtype):
    arrays = [x.astype(dtype) if isinstance(given, Data) else x for x, given in zip(case.arrays(), case.inputs)]
    tensors = [mg.tensor(x, requires_grad=x.dtype == dtype) for x in arrays]
    results = parts(case.function(*tensors))
    expected = parts(case.function(*leaves([x.astype("float32") if x.dtype == dtype else x for x in arrays])))
    for y, wide in zip(results, expected, strict=True):
        assert y.dtype == (dtype if wide.dtype == "float32" and not case.float_type else wide.dtype)
        y, wide = y.numpy().astype(complex), wide.numpy().astype(complex)
        assert_allclose(y, wide, rtol=0.02, atol=0.02 * np.abs(wide[np.isfinite(wide)]).max(initial=0))
    recorded = [y.sum() for y in results if y.requires_grad]
    assert all(
        grad.dtype == dtype for grad in mg.gradients(recorded, [x for x in tensors if x.requires_grad], zeros=True)
    )


@each_function_once(lambda case: case.inputs and case.fixed_size and "f" in case.kinds)
def test_vmap_keeps_float32(case):
    arrays = case.arrays("float32")
    expected = [mg.stack([y, y]) for y in parts(case.function(*leaves(arrays)))]
    assert_same(parts(mg.vmap(case.function)(*[np.stack([x, x]) for x in arrays])), expected, exact=False)


@each_function_once(lambda case: case.differentiable)
def test_forward_mode_is_the_transpose_of_backward(case):
    arrays = case.arrays("float64")
    moving = [at for at, x in enumerate(arrays) if x.dtype.kind == "f"]
    slopes = dict(zip(moving, gradients(score(case, *(tensors := leaves(arrays))), tensors)))
    for chosen in [moving, *([[at] for at in moving] if len(moving) > 1 else [])]:
        tangents = [weights(x) ** 3 if at in chosen else None for at, x in enumerate(arrays)]
        pushed = mg.jvp(lambda *tensors: score(case, *tensors), arrays, tangents)[1]
        expected = sum((slopes[at] * tangents[at]).sum().item() for at in chosen)
        assert not pushed.requires_grad
        assert_allclose(pushed.item(), expected, *[1e-8 if pushed.dtype == np.float64 else 1e-2] * 2)


@every(12, lambda case: case.differentiable and case.fixed_size)
def test_forward_mode_nests_with_reverse_mode_and_itself(case):
    arrays = case.arrays("float64")
    at = next(at for at, x in enumerate(arrays) if x.dtype.kind == "f")
    x, v = arrays[at], weights(arrays[at])

    def f(x):
        return score(case, *[x if place == at else mg.tensor(other) for place, other in enumerate(arrays)])

    def along(f):
        return lambda x: mg.jvp(f, (x,), (v,))[1]

    expected = mg.grad(lambda x: (mg.grad(f)(x) * v).sum())(x).numpy()
    tolerances = [1e-7 if f(mg.tensor(x)).dtype == np.float64 else 1e-2] * 2
    assert_allclose([along(mg.grad(f))(x).numpy(), mg.grad(along(f))(x).numpy()], [expected] * 2, *tolerances)
    assert_allclose(along(along(f))(x).item(), (expected * v).sum(), *tolerances)


@each_function_once(lambda case: case.inputs)
def test_a_write_to_a_result_does_not_reach_the_arguments(case):
    tensors = leaves(case.arrays(dtype := types(case)[0]))
    for y in outcome(case, *tensors):
        with mg.no_grad():
            if not any(y is x for x in tensors):
                y *= y.dtype.type(0)
    for x in tensors:
        try:
            x.copy()
        except TypeError as error:  # once, if the result was a view
            assert "in NumPy or PyTorch it would have" in str(error)
    assert_same(tensors, case.arrays(dtype))


@each_function_once(lambda case: case.inputs and case.name.split()[0] in PUBLIC)
@pytest.mark.sampled(2)
def test_arrays_give_tensors_of_their_own(case):
    for dtype in types(case):
        arrays = case.arrays(dtype)
        results = parts(case.function(*arrays))
        assert_same(results, parts(case.function(*leaves(arrays))))
        assert not any(np.shares_memory(x, y.numpy()) for x in arrays for y in results)


@each_function_once(lambda case: case.inputs and case.differentiable)
@pytest.mark.sampled(3)
def test_detect_anomaly_sees_nothing_inside_an_op(case):
    tensors = leaves(case.arrays())
    expected = outcome(case, *tensors)
    if all(np.isfinite(y.numpy()).all() for y in expected):
        with mg.detect_anomaly():
            assert_same(outcome(case, *tensors), expected)
    else:
        with pytest.raises(FloatingPointError), mg.detect_anomaly():
            outcome(case, *tensors)


@each_function_once(lambda case: case.spellings)
def test_numpy_functions_and_methods_do_the_same(case):
    tensors = leaves(case.arrays(types(case)[0]))
    for spelling in case.spellings:
        assert_same(outcome(case._replace(function=spelling), *tensors), outcome(case, *tensors))


def assert_same_by_case(actual, expected):
    for key in expected:
        try:
            assert_same(actual[key], expected[key], exact=False)
        except AssertionError as error:
            error.add_note(f"in the case {key}")
            raise


def with_gradients(results, tensors):
    """Lighter to compile than `outcome`, whose score is the same for every case."""
    recorded = [y for y in results if y.requires_grad]
    return [*results, *gradients(recorded, tensors, grads=list(map(weights, recorded)))] if recorded else results


def some_types(at, case):
    """Code is generated by op, so an op's first case gets all types. Every third of the others gets one, in turns."""
    if at == 0 and case.name.split()[0] in OPS:
        return types(case)
    return [] if at % 3 else [types(case)[at % len(types(case))]]


def one_type(at, case):
    return types(case)[:1] if at < 2 else []


def all_types(at, case):
    return types(case)


@each_function(lambda case: case.inputs)
@pytest.mark.parametrize("chosen", [some_types, pytest.param(all_types, marks=pytest.mark.large)])
def test_jit_equals_eager(cases, chosen):
    check_jit(cases, chosen, is_open=False)


@pytest.mark.sampled(8)
@each_function(lambda case: case.inputs)
@pytest.mark.parametrize("chosen", [one_type, pytest.param(all_types, marks=pytest.mark.large)])
def test_deferred_jit_equals_eager(cases, chosen):
    """The front end is the same for all ops, and the back end is that of the test above."""
    check_jit(cases, chosen, is_open=True)


def check_jit(cases, chosen, is_open):
    runs = {f"{at}: {case.name}, {dtype}": (case, dtype) for at, case in enumerate(cases) for dtype in chosen(at, case)}
    functions = {key: case.function for key, (case, _) in runs.items()}

    def run(inputs):
        if is_open:  # so that the call is deferred
            print(end="")
        return {key: with_gradients(parts(functions[key](*tensors)), tensors) for key, tensors in inputs.items()}

    compiled = mg.jit(run, strict=True)
    for change in np.copy, np.flip:  # then new values, which the trace has not seen
        inputs = {key: leaves([np.array(change(x)) for x in case.arrays(dtype)]) for key, (case, dtype) in runs.items()}
        assert_same_by_case(compiled(inputs), run(inputs))


RUN_SAVED_GRAPHS = """
import sys, minigrad as mg
results = {}
for path, inputs in mg.load(sys.argv[1]).items():
    try:
        results[path] = list(mg.Graph.load(path).run(*inputs).values())
    except Exception as error:
        results[path] = repr(error)
mg.save(results, sys.argv[1])
"""


def run_elsewhere(folder, runs):
    """For each case, the results of eager mode and of its graph in another process, which gets new values."""
    jobs, found = {}, [[] for _ in CASES]
    for at, case in enumerate(CASES):
        for dtype, form in runs(case) if case.inputs else ():
            arrays, path = case.arrays(dtype, form), str(folder / f"{at}-{dtype}-{form}")
            others = [np.array(np.flip(x)) for x in arrays]

            def run(*tensors, case=case):
                results = parts(case.function(*tensors))
                recorded = [y for y in results if y.requires_grad]
                slopes = [mg.cos(y.detach()) for y in recorded]  # `weights` needs a size that the data may decide
                return [*results, *gradients(recorded, tensors, grads=slopes)] if recorded else results

            try:
                expected = [y.numpy() for y in run(*leaves(others))]
            except REFUSALS:
                assert form != "plain"
                continue
            try:
                mg.Graph.trace(run, *leaves(arrays)).save(file := io.BytesIO())
            except Exception as error:
                found[at].append((error, expected))
                continue
            Path(path).write_bytes(file.getvalue())
            jobs[path] = others
            found[at].append((path, expected))
    mg.save(jobs, folder / "jobs")
    subprocess.run([sys.executable, "-c", RUN_SAVED_GRAPHS, folder / "jobs"], check=True)
    results = mg.load(folder / "jobs")
    return [[(results.get(key, key), expected) for key, expected in each] for each in found]


def other_runs(case):
    return [*[(dtype, "plain") for dtype in types(case)[1:]], (types(case)[0], "empty"), (types(case)[0], "0-d")]


def first_run(case):
    return [(types(case)[0], "plain")]


@pytest.mark.parametrize("runs", [first_run, pytest.param(other_runs, marks=pytest.mark.large)])
def test_a_saved_graph_gives_the_same_bits_in_a_fresh_process(runs, tmp_path):
    """One test for all cases, or each of pytest's workers would save them all."""

    def bits(results):
        return [(y.dtype, y.shape, y.tobytes()) for y in results]

    wrong = [
        (case.name, actual)
        for case, found in zip(CASES, run_elsewhere(tmp_path, runs), strict=True)
        for actual, expected in found
        if isinstance(actual, Exception | str) or bits(actual) != bits(expected)
    ]
    assert wrong == []


@every(24, lambda case: case.differentiable)
def test_a_jitted_function_can_be_differentiated(case):
    """The way into and out of the call is the same for all; `test_jit_equals_eager` compiles every gradient."""
    compiled, tensors = case._replace(function=mg.jit(case.function, strict=True)), leaves(case.arrays())
    expected = outcome(case, *tensors)
    for _ in range(2):
        assert_same(outcome(compiled, *tensors), expected, exact=False)


def to_second_order(case, tensors):
    """The results, the gradients from a pass on arrays and from one on tensors, and second derivatives."""
    if not case.differentiable:
        return parts(case.function(*tensors))
    first = gradients(score(case, *tensors), tensors, create_graph=True)
    second = gradients([(grad * weights(grad)).sum() for grad in first], tensors)
    return [*outcome(case, *tensors), *first, *second]


@pytest.fixture
def runs(monkeypatch):
    """Each primitive that runs, with its inputs and results."""
    log, run = [], Primitive._run

    def copies(arrays):
        """An op that calls another may go on to write in these."""
        return [x.copy() if isinstance(x, np.ndarray) else x for x in arrays]

    def logged(op, *inputs):
        out = run(op, *inputs)
        log.append((op, copies(inputs), copies(parts(out))))
        return out

    monkeypatch.setattr(Primitive, "_run", logged)
    return log


def run_to_second_order(case, dtype):
    tensors = leaves(case.arrays(dtype))
    case.function(*tensors)
    if case.differentiable and dtype in TYPES["f"]:
        first = gradients(score(case, *tensors), tensors, create_graph=True)
        gradients([grad.sum() for grad in first], tensors)


@each_function_once(
    lambda case: case.inputs and case.name.split()[0] not in ("tensor", "asarray", "zeros_like", "ones_like")
)
def test_shape_rules_agree_with_results(case, runs):
    for dtype in types(case):
        run_to_second_order(case, dtype)
    assert runs
    for op, inputs, results in runs:
        inferred = op.infer(*[Spec(x.shape, x.dtype) for x in inputs])
        for spec, y in zip([inferred] if isinstance(inferred, Spec) else inferred, results, strict=True):
            shape = tuple(real if size is None else size for size, real in zip(spec.shape, y.shape, strict=True))
            assert (shape, spec.dtype) == (y.shape, y.dtype), op


def test_fused_ops_equal_their_decomposition(runs):
    for case in CASES:
        tensors = leaves(case.arrays(types(case)[0]))
        with_gradients(parts(case.function(*tensors)), tensors)  # some run only in a backward pass
        if case.name.startswith("loop "):  # and some only in forward mode
            mg.jvp(case.function, tuple(tensors), tuple(map(mg.ones_like, tensors)))
    mg.random.default_rng(0).uniform(size=(2, 3))
    fused = [entry for entry in runs if getattr(entry[0], "decompose", None)]
    with_formula = {kind for kind in concrete(Elementwise) if kind.decompose}
    assert {type(op) for op, _, _ in fused} == concrete(Fused) | with_formula
    for op, inputs, results in fused:
        assert_same(parts(op.decompose(*leaves(inputs))), results, exact=False)


def concrete(family):
    children = [child for child in family.__subclasses__() if child.__module__.startswith("minigrad.ops.")]
    return {leaf for child in children for leaf in concrete(child)} or {family}


def test_every_primitive_has_a_case(runs):
    for case in CASES:
        run_to_second_order(case, types(case)[0])
    mg.random.default_rng(0).uniform(size=(2, 3))
    graph = mg.Graph()  # the ops on sizes come up only in a graph
    x, k = graph.input("x", [None]), graph.input("k", [], "int64")
    graph.add_output("y", (x + graph.input("y", [None]))[:k] * mg.arange(k) / x.shape[0])
    assert graph.run([1, 2], 2, [3, 4])["y"].tolist() == [0, 3]
    assert concrete(Primitive) - {type(op) for op, _, _ in runs} == set()


def test_every_public_function_and_operator_has_a_case():
    functions = {name for name, value in PUBLIC.items() if inspect.isfunction(value)}
    operators = {name for name in dir(mg.Tensor) if name.startswith("__") and name.strip("_") in operator.__all__}
    transforms = {"grad", "value_and_grad", "vjp", "jvp", "vmap", "jacobian", "hessian"}
    not_ops = transforms | {
        "functional_call",
        "check_non_finite",
        "checkpoint",
        *("quint8", "quint4", "qint8", "qint4", "qint32", "gradcheck", "numeric_gradient", "detect_anomaly"),
        "gradients",
        "is_grad_enabled",
        *("set_default_dtype", "get_default_dtype", "finfo", "iinfo"),
        *("jit", "save", "load", "summary", "profile", "to_dot", "autocast", "set_num_threads", "get_num_threads"),
        "__index__",
        "__contains__",
        *vars(aliases),  # each has a case in test_spellings.py
    }
    assert (functions | operators) - not_ops - {case.name.split()[0] for case in CASES} == set()
