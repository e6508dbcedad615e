"""Every case of `op_cases` gives the same in ONNX Runtime, or is refused in the name of an op that the manual lists."""

import re
from pathlib import Path

import pytest
from onnx_checks import assert_agrees, exported
from op_cases import CASES
from op_cases.makers import Data

import minigrad as mg
from minigrad.core.op import Primitive
from minigrad.graph.onnx import elementwise, translation

TYPES = {"f": ["float32", "float64"], "i": ["int64", "int32"], "b": ["bool"]}
REFUSED = {"solve", "solve_triangular", "inv", "slogdet", "cofactors", "cholesky", "eigh", "svd", "svdvals", "qr"}
REFUSED |= {"recompose", "warn_at_repeats", "gammainc", "gammainc_ratio", "eig", "expm", "nextafter", "encode", "codes"}
REFUSED |= {"cholesky_gradient", "fft", "complex", "complex_part", "conjugate"}
REFUSED_AT_TIMES = {"det", "random_state", "cast"}
ALSO = {("linalg.det", "float64"), ("linalg.det", "gradient")}


def is_refused(case):
    factorizing = r"(np\.)?linalg\.(solve|cho|lstsq|expm|inv|slogdet|eig|svd|pinv|matrix_[rf]|qr"
    factorizing += r"|norm ord=(nuc|-?2 axis=\(|2 keepdims))"
    is_complex = any(x.dtype.kind == "c" for x in case.arrays()) or re.match(r"fft\.\w*fft[2n]?\b", case.name)
    return is_complex or bool(re.match(f"{factorizing}|astype quantized|np.nextafter|gammainc", case.name))


def parts(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def with_gradients(case):
    def function(*tensors):
        tensors = [x.detach().requires_grad_(x.dtype.kind == "f") for x in tensors]
        score = sum(mg.sin(y / (1 + abs(y))).sum() for y in parts(case.function(*tensors)) if y.dtype.kind == "f")
        return mg.gradients(score, [x for x in tensors if x.dtype.kind == "f"], zeros=True)

    return function


def check(case, function, dtype, form="plain", dynamic=False):
    names = [f"x{place}" for place in range(len(case.inputs))]
    axes = {
        name: {axis: "n" for axis, size in enumerate(x.shape) if size is None}
        for name, x in zip(names, case.inputs)
        if dynamic and isinstance(x, Data)
    }
    traced, arrays = case.arrays(dtype, "plain" if dynamic else form), case.arrays(dtype, form)
    try:
        graph = mg.Graph.trace(function, *map(mg.tensor, traced), input_names=names, dynamic_axes=axes)
        graph.run(*arrays)
    except (ValueError, IndexError, TypeError):
        assert dynamic or form != "plain"  # some ops refuse those, and other tests say which
        return
    try:
        session = exported(graph)
    except NotImplementedError as error:
        assert re.search(r"the op (\w+) has no ONNX form", str(error))[1] in REFUSED | REFUSED_AT_TIMES
        assert is_refused(case) or (case.name.split()[0], "gradient" if function != case.function else dtype) in ALSO
    else:
        assert not is_refused(case)
        assert_agrees(session, arrays, function(*map(mg.tensor, arrays)))


LAST_OF_EACH_FUNCTION = {case.name.split()[0]: case for case in CASES}


@pytest.mark.parametrize("case", LAST_OF_EACH_FUNCTION.values(), ids=LAST_OF_EACH_FUNCTION)
def test_values(case):
    check(case, case.function, TYPES[case.kinds[0]][0])


@pytest.mark.large
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_all_cases_types_shapes_and_gradients(case):
    first = TYPES[case.kinds[0]][0]
    for dtype in [dtype for kind in case.kinds for dtype in TYPES[kind]]:
        check(case, case.function, dtype)
    for form, dynamic in [("empty", False), ("0-d", False), ("plain", True), ("empty", True)]:
        check(case, case.function, first, form, dynamic)
    if case.differentiable and case.inputs and first == "float32":
        check(case, with_gradients(case), first)
        check(case, with_gradients(case), first, dynamic=True)


def test_the_manual_lists_the_ops_without_a_form():
    def family(kind):
        return [kind, *[member for child in kind.__subclasses__() for member in family(child)]]

    known = translation._RULES.keys() | translation._MAKERS.keys() | elementwise.FORMULAS.keys()
    kinds = [kind for kind in family(Primitive) if kind.__module__.startswith("minigrad.ops")]
    ops = {kind._name for kind in kinds if not getattr(kind, "decompose", None) and not kind.__subclasses__()}
    assert ops - known | {name for name, formula in elementwise.FORMULAS.items() if not formula} == REFUSED
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text("utf-8")
    rows = re.findall(r"^\|.*\| (`.*) \|$", page.split("## Ops without an ONNX form")[1].split("##")[0], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == REFUSED | REFUSED_AT_TIMES
