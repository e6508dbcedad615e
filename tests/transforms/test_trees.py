"""`mg.tree`, and dataclasses as pytrees."""

from collections import OrderedDict, namedtuple
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg

Pair = namedtuple("Pair", "left right")


@dataclass
class Line:
    slope: Any
    offset: Any = 0.0
    gain: ClassVar[float] = 1.0

    def at(self, x):
        return self.gain * (self.slope * x + self.offset)


@dataclass(frozen=True, slots=True)
class Point:
    x: Any
    y: Any


@dataclass
class Doubling:
    value: Any
    factor: InitVar[int] = 2
    notes: list = field(default_factory=list)

    def __post_init__(self, factor):
        self.value = self.value * factor


@dataclass
class Derived:
    value: Any

    def __post_init__(self):
        self.square = self.value**2


@dataclass(eq=False)
class Caching:
    value: Any

    @cached_property
    def square(self):
        return self.value**2


def vector(n=1.0):
    return mg.tensor([1.0, 2.0]) * n


def plain(tree):
    return mg.tree.map(lambda x: x.tolist() if isinstance(x, mg.Tensor) else x, tree)


def is_whole(jitted):
    return "whole call" in jitted.explain()


def test_flatten_and_unflatten():
    tree = {"b": [1, None, Pair(2, ())], "a": OrderedDict(z=Point(3, "four"), y=Line(5, 6))}
    leaves, structure = mg.tree.flatten(tree)
    assert leaves == mg.tree.leaves(tree) == [3, "four", 5, 6, 1, 2]
    assert mg.tree.unflatten(structure, leaves) == tree
    assert {structure} == {mg.tree.flatten(dict(reversed(tree.items())))[1]}
    assert mg.tree.leaves(tree["b"], lambda x: x is None or x == ()) == [1, None, 2, ()]
    assert mg.tree.leaves(Line) == [Line]
    with pytest.raises(ValueError, match="has 6 leaves, but there are 7"):
        mg.tree.unflatten(structure, range(7))


def test_map():
    assert mg.tree.map(lambda x, y: (x, y), Line(1, [2, None]), Line(None, [[3], None])) == Line(
        (1, None), [(2, [3]), None]
    )
    assert mg.tree.map(len, ["ab", (1,)], is_leaf=lambda x: type(x) is tuple) == [2, 1]
    with pytest.raises(ValueError, match=r"tree\['a'\]\.offset is a list of \[0\] in the first tree, but a int"):
        mg.tree.map(max, {"a": Line(1, [2])}, {"a": Line(1, 2)})


def test_rebuilding_runs_no_constructor_and_drops_what_is_cached():
    assert mg.tree.map(lambda x: x + 1, Doubling(1)).value == 3
    cached = Caching(vector())
    cached.square  # noqa: B018
    assert mg.grad(lambda c: c.square.sum())(cached).value.tolist() == [2, 4]


def test_other_attributes_make_a_leaf():
    derived = Derived(vector())
    assert mg.tree.leaves(derived)[0] is derived
    with pytest.raises(TypeError, match="pytree only if all its attributes are fields"):
        mg.grad(lambda d: d.square.sum())(derived)


def test_derivatives():
    line, x = Line(vector(), 3.0), vector(2)
    assert plain(mg.grad(lambda line: line.at(x).sum())(line)) == Line([2, 4], 2)
    swap = lambda p: Point(p.y * 2, p.x * p.y)  # noqa: E731
    assert plain(mg.jvp(swap, (Point(2.0, 3.0),), (Point(1.0, 10.0),))) == (Point(6, 6), Point(20, 23))
    assert plain(mg.vjp(swap, Point(2.0, 3.0))[1](Point(1.0, 10.0))) == (Point(30, 22),)
    assert plain(mg.jacobian(swap)(Point(2.0, 3.0))) == Point(Point(0, 2), Point(3, 2))
    settings = Line("kept")
    _, (aux, same) = mg.grad(lambda x: (x * x, (Point(x, "name"), settings)), has_aux=True)(1.0)
    assert same is settings and aux.y == "name" and not aux.x.requires_grad


def test_vmap():
    f = lambda line, x: Point(line.at(x), None)  # noqa: E731
    assert plain(mg.vmap(f)(Line(vector(), vector(10)), vector())) == Point([11, 24], None)
    assert plain(mg.vmap(f, (Line(0, None), None))(Line(vector(), 5.0), 2.0)) == Point([7, 9], None)


def test_vmap_hands_on_a_shared_dataclass_itself():
    shared = Line(vector(), [])
    shared.offset.append(shared)

    def f(x, line):
        assert line is shared
        return x * line.slope

    assert mg.vmap(f, (0, None))(vector(), shared).tolist() == [[1, 2], [2, 4]]


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit])
def test_loops(wrap):
    def run(p, xs):
        p, ys = mg.scan(lambda p, x: (Point(p.y, p.x + x.slope), Line(p.x, None)), p, Line(xs, None))
        p = mg.while_loop(lambda p: p.x < 100, lambda p: replace(p, x=p.x * 2), p)
        return mg.cond(p.x > 0, lambda: p, lambda: Point(p.y, p.x)), ys.slope[-1]

    a, b = 1.0, 2.0
    for x in range(40):
        last, a, b = a, b, a + x
    assert plain(wrap(run)(Point(mg.tensor(1.0), mg.tensor(2.0)), mg.arange(40.0))) == (Point(a, b), last)


def test_a_loop_names_the_field():
    with pytest.raises(ValueError, match=r"carry\[0\]\.y is float32\[\] and then float32\[2\]"):
        mg.scan(lambda c, _: ([Point(c[0].x, vector())], None), [Point(0.0, 0.0)], length=2)
    with pytest.raises(TypeError, match="a Point of 'x', 'y' and then a Line"):
        mg.scan(lambda c, _: (Line(c.x, c.y), None), Point(0.0, 0.0), length=2)


def test_graphs_name_inputs_and_outputs_by_field():
    graph = mg.Graph.trace(lambda p: Line(p.x + p.y, p.x), Point(vector(), vector()))
    assert graph.run(**{"p.x": [1, 2], "p.y": [3, 4]})["slope"].tolist() == [4, 6]


def test_save_still_refuses_a_dataclass(tmp_path):
    with pytest.raises(TypeError, match="Line"):
        mg.save({"line": Line(vector())}, tmp_path / "line.safetensors")


@pytest.mark.parametrize(
    "f",
    [
        lambda line: line.at(2),
        lambda line: Point(line.slope + 1, [Doubling(line.slope * line.offset)]),
        lambda line: replace(line, slope=line.slope * line.offset).at(1),
        lambda line: mg.tree.map(lambda p, g: p - g, line, mg.grad(lambda line: line.at(3).sum())(line)),
    ],
)
def test_one_whole_call_serves_every_instance(f):
    jitted = mg.jit(f)
    for n in (1.0, 2.0, 3.0):
        assert plain(jitted(Line(vector(n), n))) == plain(f(Line(vector(n), n)))
    assert is_whole(jitted), jitted.explain()
    assert jitted.explain().endswith("compiled 1 times")


DEFAULT = Caching(vector())


def rebinds(line, other):
    line.slope = line.slope + 1
    return other.slope * 2


def writes(line, other):
    line.slope += 1
    return other.slope * 2


def marks(line, other):
    line.mark = 1
    return line.slope * 2


@pytest.mark.parametrize(
    "f",
    [
        *(rebinds, writes, marks),
        lambda a, b: a.slope * (2 if a is b else 3),
        lambda a, b: a.slope * getattr(a, "mark", 5),
        lambda a, b: Derived(a.slope + 1).square,
        lambda a, b: (a.slope + 1, a),
        lambda a, b: [Line(a.slope + 1)] * 2,
    ],
)
def test_jit_behaves_as_without(f):
    def history(f):
        kept, found = Line(vector()), []
        for pattern in ("new", "new", "same", "same", "marked", "kept", "kept", "kept", "new"):
            a = kept if pattern == "kept" else Line(vector(len(found)))
            b = a if pattern == "same" else Line(vector(7))
            if pattern == "marked":
                a.mark = 3
            result = f(a, b)
            identities = type(result) is not mg.Tensor and (result[1] is a, result[0] is result[1])
            found.append(plain((result, vars(a), vars(b), identities)) if pattern != "marked" else identities)
        return found

    assert repr(history(mg.jit(f))) == repr(history(f))


def test_jit_keeps_identity_and_caches():
    f = mg.jit(lambda c: c.value * (2 if c is DEFAULT else 3))
    assert [f(c).tolist()[0] for c in (Caching(vector()), Caching(vector()), DEFAULT, Caching(vector()))] == [
        3,
        3,
        2,
        3,
    ]
    g = mg.jit(lambda c: c.square + 1)
    for n in (1, 2, 3):
        c = Caching(vector(n))
        g(c)
        c.value = vector(0)
        assert g(c).tolist()[0] == n * n + 1


def test_jit_follows_the_class(monkeypatch):
    f = mg.jit(lambda line: line.at(1))
    assert f(Line(vector())).tolist() == [1, 2]
    monkeypatch.setattr(Line, "gain", 3.0)
    assert f(Line(vector())).tolist() == [3, 6]


@pytest.mark.parametrize("read", [mg.tree.leaves, lambda line: mg.tree.leaves(replace(line))])
def test_jit_guards_fields_that_no_line_names(read):
    line = Line(vector(), vector())
    f = mg.jit(lambda x: sum(read(line)) * x)
    assert f(vector()).tolist() == [2, 8] and is_whole(f)
    line.offset = vector(2)
    assert f(vector()).tolist() == [3, 12]


@pytest.mark.parametrize("unused", [[], list(range(3000)), open])
def test_lasting_state_compiles_whole_whatever_else_it_holds(unused):
    state, f = Line(vector(), [unused]), mg.jit(lambda state, x: state.slope * x)
    for n in range(6):
        state.offset.append(n)
        assert f(state, vector()).tolist() == [1, 4]
    assert is_whole(f), f.explain()


def test_a_custom_op_with_a_dataclass_setting_sees_each_value():
    class Scale(mg.Op):
        line: Any
        inline = False

        def forward(self, x):
            return x * np.float32(self.line.offset)

    f = mg.jit(lambda line, x: Scale(line)(x))
    for n in (1.0, 2.0, 3.0):
        assert_allclose(f(Line(vector(), n), vector()), [n, 2 * n])
