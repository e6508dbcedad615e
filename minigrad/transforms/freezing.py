"""Deciding whether a custom op may be traced, without any of its side effects; and freezing it as graphs if so."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..autograd.custom_rules import (
    backward_on_tensors,
    custom_backward,
    duplicate,
    forward_on_tensors,
    is_symbolic,
    with_all_gradients,
)
from ..autograd.mimic import Unmatched
from ..autograd.modes import is_grad_enabled, no_grad
from ..autograd.trace import WATCH, Trace
from ..core import dtypes
from ..core.cpython import frame_at
from ..core.graph import Graph, Value, as_tuple
from ..core.handlers import is_under_handler
from ..core.interpreter import run
from ..core.op import Array, Effect, OnComplex, Op, Operand, Spec
from ..core.sizes import DYNAMIC_GRAPHS, Size, evaluate, names_in, rescoped, written
from ..core.threads import LOCK
from ..ops.base.broadcasts import keeping_broadcast
from ..ops.base.call import Call
from ..ops.base.numpy_typing import is_numpy_lenient
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor
from .staging import Staged, Staging, Subgraph, stage

OPERAND = ()  # among the arguments of an op, the place of an array. The others are numbers, strings and `None`.
_REMEMBERED = 512  # verdicts
_MOST_OPS = 500  # in a method, whose loops are unrolled
_STRICT = "NumPy is set to raise on inf or NaN"
_FEW = 8  # sets of settings, for one class and its operands


class Frozen(Call):
    """A custom op, as the graph of its `forward` for some settings and operands. Its `backward` is still the op's."""

    op: Op
    arguments: tuple[object, ...]
    several_results: bool
    _reads_output = True
    # The graph of `backward`, and the arguments that it has gradients for. It is no setting, so no file holds it.
    _pullback = cast(tuple[Graph, list[int]] | None, None)
    _on_complex = OnComplex.OWN_RULE

    def given(self, operands: Sequence[Array]) -> list[Any]:
        return _filled(self.arguments, operands)

    def backward(self, grads: tuple[Array, ...], outs: tuple[Array, ...], *operands: Array) -> tuple[Array, ...]:
        is_lifted = isinstance(outs[0], Operand)
        if self._pullback and is_lifted and not (is_grad_enabled() or is_symbolic(outs[0])):
            graph, places = self._pullback
            seeds = [each for each in with_all_gradients(grads, outs) if each is not None]
            found = dict(zip(places, map(asarray, run(graph, [*seeds, *outs, *operands]))))
            gradients = tuple(map(found.get, range(len(self.arguments))))
        else:
            grad, out = (grads, outs) if self.several_results else (grads[0], outs[0])
            gradients = custom_backward(self.op, grad, out, self.given(operands), lifted=is_lifted)
        return tuple([each for each, x in zip(gradients, self.arguments) if x == OPERAND])


@dataclass(eq=False)
class Verdict:
    """What a trial of an op's methods has shown. It stands for as long as its guards hold."""

    op: Op  # a copy, which keeps the settings alive
    obstacle: str | None = None  # why the op has to be called back
    frozen: Frozen | None = None  # unless it reads tensors from outside, or rests on dynamic sizes
    tensors: Sequence[Tensor] = ()  # those from outside
    guards: Sequence[Any] = ()
    watch: object = None  # the latest that has seen the lines of the methods

    def holds(self) -> bool:
        return not (any(next(each.changes(), None) for each in self.guards) or any(x._edge for x in self.tensors))


_verdicts = OrderedDict[Hashable, Verdict]()
_variants = Counter[Any]()


def verdict_on(op: Op, inputs: Sequence[Any], *, is_thrifty: bool = False) -> Verdict:
    """Whether the op's methods only compute, for such inputs. If `is_thrifty`, settings that keep changing say no."""
    if op._stash or getattr(op, "__slots__", None):
        return Verdict(op, "it keeps state on self")
    if not is_numpy_lenient():
        return Verdict(op, _STRICT)
    specs = tuple([(written(x.shape), x.dtype) for x in inputs if _is_operand(x)])
    family = type(op), specs
    key = specs, dtypes.default_float(), _key(op), *[_is_operand(x) or _key(x) for x in inputs]
    known, watch = _verdicts.get(key), WATCH.get()
    if known and known.holds():
        if watch and known.watch is not watch and not known.obstacle:  # it has to guard what they read, too
            _trial(op, inputs)
            known.watch = watch
        return known
    if is_thrifty and _variants[family] >= _FEW:
        return Verdict(op, "its settings keep changing")
    verdict = _trial(op, inputs)
    with LOCK:
        _verdicts[key], verdict.watch = verdict, watch
        _variants[family] += 1
        if len(_verdicts) > _REMEMBERED:
            _verdicts.popitem(last=False)
        if len(_variants) > _REMEMBERED:
            _variants.clear()
    return verdict


def _is_operand(x: Any) -> bool:
    return not (x is None or isinstance(x, int | float | complex | str))


def _key(item: Any) -> Any:
    """What tells a setting from others: its value, or if it may change, its identity. Guards see to the rest."""
    if isinstance(item, Op):
        return type(item), *[(name, _key(value)) for name, value in vars(item).items()]
    if type(item) is tuple:
        return tuple(map(_key, item))
    is_plain = type(item) in (bool, int, float, complex, str) or isinstance(item, np.generic)
    return (type(item), repr(item)) if is_plain else id(item)


def _filled(arguments: Sequence[Any], operands: Sequence[Array]) -> list[Any]:
    rest = iter(operands)
    return [next(rest) if x == OPERAND else x for x in arguments]


class _Method(Subgraph):
    """The graph of a method. It takes dynamic sizes to be large and unequal, and lets no branch depend on them."""

    assumes = False  # something of the sizes that each run would have to check

    def value_of(self, x: Array) -> Value:
        if type(x) is np.ndarray:  # its owner may yet write to it; and a buffer of zeros should take no memory
            is_blank = x.ndim and x.flags.c_contiguous and not x.view(np.uint8).any()
            x = np.broadcast_to(np.zeros((), x.dtype), x.shape) if is_blank else keeping_broadcast(np.copy, x)
        return super().value_of(x)

    def add(self, op: Op, inputs: Sequence[Value], results: Any) -> Any:
        if any(size is None for spec in as_tuple(results) for size in spec.shape):
            raise Unmatched(f"the size of the result of {op._name} depends on the data")
        return super().add(op, inputs, results)

    def guess(self, size: Size) -> Any:
        return evaluate(size.expression, {name: 10007 + 100 * place for place, name in enumerate(names_in(size))})

    def decide(self, condition: Size, *, strict: bool) -> bool:
        if strict:
            raise Unmatched(f"it depends on whether {condition}")
        answer = bool(self.guess(condition))
        self.assumes |= (condition.expression[0], answer) not in (("==", False), ("!=", True))
        return answer


class _Trying(Staging):
    def __init__(self, graph: Graph, most_ops: float) -> None:
        super().__init__(graph)
        self._caller, self._ops_left = frame_at(1), most_ops

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        self._ops_left -= 1
        if self._ops_left < 0:
            self.refuse(f"it has over {_MOST_OPS} ops, which are slow to compile; use mg.scan, or set inline = True")
        if not is_numpy_lenient():
            self.refuse(_STRICT)
        if op._effect > Effect.NONE and is_under_handler(self._caller):
            self.refuse(f"it may catch an error of {op._name}")
        return super().intercept(op, inputs)

    def capture(self, tensor: Tensor) -> Array:
        if tensor._edge or isinstance(tensor._data, Value):
            self.refuse("it uses a tensor from outside that may require a gradient")
        return super().capture(tensor)

    def before_write(self, tensor: Tensor) -> None:
        if not self.made(tensor):
            self.refuse("it draws random numbers, or writes to a tensor from outside")

    def before_grad(self, tensor: Tensor, *, writing: bool) -> None:
        if not self.made(tensor):
            self.refuse("it uses the .grad of a tensor from outside")

    def refuse(self, reason: str) -> None:
        raise Unmatched(reason)

    note_effect = refuse


def _staged(op: Op, method: Callable[..., Any], specs: Sequence[Any]) -> tuple[Staged, Any]:
    """The graph of a method, and guards on what it has read. It is stopped before any side effect."""
    graph = _Method()
    specs = [Spec(rescoped(x.shape, graph), x.dtype) for x in specs]
    if any(Size in map(type, x.shape) for x in specs):
        DYNAMIC_GRAPHS.include(graph)
    most_ops = math.inf if op.inline else _MOST_OPS
    return run_method({"self": op}, lambda: stage(no_grad()(method), specs, _Trying(graph, most_ops)))


def run_method(roots: dict[str, Any], staging: Callable[[], Staged]) -> tuple[Staged, Any]:
    """`run_if_closed`, for a method that gets mimics."""
    staged, guards = Trace.run_if_closed(roots, staging)
    if guards.has_named("type"):
        raise TypeError("it uses type, which would tell a traced array from a real one")
    return staged, guards


def _trial(original: Op, inputs: Sequence[Any]) -> Verdict:
    op = duplicate(original)
    arguments = tuple([OPERAND if _is_operand(x) else x for x in inputs])
    operands = list(filter(_is_operand, inputs))
    verdict, places = Verdict(op), list[int]()

    def forward(*tensors: Tensor) -> Any:
        return forward_on_tensors(op, *_filled(arguments, tensors))

    def backward(*tensors: Tensor) -> list[Array]:
        rest = iter(tensors)
        grads = tuple([next(rest) if dtypes.is_differentiable(y.dtype) else None for y in results])
        outs = tuple([next(rest) for _ in results])
        grad, out = (grads, outs) if several else (grads[0], outs[0])
        gradients = backward_on_tensors(op, grad, out, _filled(arguments, list(rest)), is_last=True)
        places[:] = [at for at, each in enumerate(gradients) if each is not None]
        return [gradients[at] for at in places]

    method = "forward"
    try:
        trials = [_staged(op, forward, operands)]
        results, several = trials[0][0].graph.outputs, trials[0][0].structure is not None
        floats = [y for y in results if dtypes.is_differentiable(y.dtype)]
        if floats and any(dtypes.is_differentiable(x.dtype) for x in operands) and _has_backward(op):
            method = "backward"
            trials.append(_staged(op, backward, [*floats, *results, *operands]))
    except (Exception, Unmatched) as error:
        verdict.obstacle = f"its {method} cannot be traced ({error})"
        return verdict
    verdict.guards = [guards for _, guards in trials]
    verdict.tensors = [x for staged, _ in trials for x in staged.captured]
    is_bound = all(type(size) is not tuple for x in operands for size in written(x.shape))  # each size is a name
    if is_bound and not verdict.tensors and not any(cast(_Method, staged.graph).assumes for staged, _ in trials):
        verdict.frozen = Frozen(trials[0][0].graph, op, arguments, several)
        vars(verdict.frozen)["_name"] = op._name
        verdict.frozen._pullback = (trials[1][0].graph, places) if trials[1:] else None
    return verdict


def _has_backward(op: Any) -> bool:
    """Whether a user's op, or the one that a `Mapped` holds, has a rule."""
    return _has_backward(op.op) if op._file_name else type(op).backward is not Op.backward
