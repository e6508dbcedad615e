"""Streaming values into and out of a running graph: sources, sinks, and runs that start before their inputs exist."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.dtypes import DTypeLike, bool_
from ..core.graph import Graph, Node, Value
from ..core.interpreter import check_input, run_node
from ..core.op import Array, Op, Spec
from ..core.quantized import codes_of
from ..core.sizes import names_in, sizes_in
from .binding import as_input
from .symbolic import SymbolicGraph

_PATIENCE = 0.1  # seconds between looks at whether any thread is left that could feed


class Source(Op):
    callback: Callable[[], Any]
    gives: Value
    inline = False

    def _run(self, *inputs: Array) -> Array:
        array = as_input(self.gives, self.callback()).copy("K")
        check_input(self.gives, array.shape, {})
        return array


class Sink(Op):
    callback: Callable[[Array], object]
    inline = False

    def _run(self, *inputs: Array) -> Array:
        self.callback(np.array(codes_of(inputs[0])))
        return np.asarray(True)  # every node has a result


def source(graph: SymbolicGraph, callback: Callable[[], Any], shape: Sequence[Any], dtype: DTypeLike) -> Value:
    _check_callable("source", callback)
    name = graph.new_name("source")
    value = graph.declared("source", name, shape, dtype)
    value.name = name
    graph.nodes.append(Node(Source(callback, value), (), (value,)))
    graph.refresh()
    return value


def sink(graph: SymbolicGraph, callback: Callable[[Array], object], value: Value) -> None:
    _check_callable("sink", callback)
    graph.add(Sink(callback), [graph.commit(value)], Spec((), bool_)).name = graph.new_name("sink")
    graph.refresh()


def _check_callable(name: str, callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"{name} takes a function first, not a {type(callback).__name__}")


class Run:
    """One run of a graph, on a worker thread. Each op runs as soon as the inputs that it depends on have been fed."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = {x.name: x for x in graph.inputs}
        self._outputs = dict(zip(graph.output_names, graph.outputs))
        self._unfed = dict(self._inputs)
        self._pending = list(graph.nodes)
        self._uses = Counter([*[x for node in graph.nodes for x in node.inputs], *graph.outputs])
        self._arrays: dict[Value, Array] = {x: x.content for x in self._uses if x.is_constant}
        self._sizes: dict[str, int] = {}
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        self._waiting: set[threading.Thread] = set()  # without a timeout
        self._worker: threading.Thread | None = None
        self._has_work = False
        with self._changed:
            self._wake()

    def feed(self, name: str, array: Any) -> None:
        """Give an input its value, which is copied. If that is refused, the run goes on waiting for it."""
        value = _named("input", self._inputs, name)
        array = as_input(value, array).copy("K")
        with self._changed:
            if name not in self._unfed:
                raise ValueError(f"the input {name!r} has been fed already; graph.start() begins another run")
            check_input(value, array.shape, self._sizes.copy())  # so that a refused shape names no size
            check_input(value, array.shape, self._sizes)
            self._arrays[self._unfed.pop(name)] = array
            self._wake()

    def result(self, name: str, timeout: float | None = None) -> Array:
        """An output, as soon as it exists. Raises the run's failure, or `TimeoutError` after that many seconds."""
        value = _named("output", self._outputs, name)
        self._await(lambda: value in self._arrays, timeout)
        return np.array(codes_of(self._arrays[value]))

    def wait(self, timeout: float | None = None) -> dict[str, Array]:
        """All outputs by name, once every op and sink has run. It raises as `result` does."""
        self._await(lambda: not self._pending and all(x in self._arrays for x in self._outputs.values()), timeout)
        return {name: self.result(name) for name in self._outputs}

    def _await(self, is_done: Callable[[], bool], timeout: float | None) -> None:
        caller, end = threading.current_thread(), time.monotonic() + (np.inf if timeout is None else timeout)
        with self._changed:
            try:
                if timeout is None:
                    self._waiting.add(caller)
                while not is_done():
                    missing = f"; still to be fed: {', '.join(self._unfed)}" if self._unfed else ""
                    if self._failure:
                        raise self._failure
                    if caller is self._worker:
                        raise RuntimeError("a source or a sink cannot wait for its own run")
                    if not self._worker and self._waiting.issuperset(x for x in threading.enumerate() if x.is_alive()):
                        raise RuntimeError(f"the run would wait for ever, with no thread left to feed it{missing}")
                    if time.monotonic() >= end:
                        raise TimeoutError(f"the run is not that far after {timeout} seconds{missing}")
                    self._changed.wait(min(end - time.monotonic(), _PATIENCE))
            finally:
                self._waiting.discard(caller)

    def _wake(self) -> None:
        """Start a worker if there is none. One lives only while it has work, so an abandoned run leaves no thread."""
        self._has_work = True
        self._changed.notify_all()
        if not self._worker and not self._failure:
            worker = threading.Thread(target=self._work, name="minigrad graph", daemon=True)
            worker.start()
            self._worker = worker

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.notify_all()
                if self._failure or not self._has_work:
                    self._worker = None
                    return
                # What is fed from now on waits for the next pass, so that no op overtakes the check of its sizes.
                self._has_work, late = False, set(self._unfed.values())
            try:
                self._pending = [x for x in self._pending if not (late.isdisjoint(x.inputs) and self._try_run(x))]
            except BaseException as error:
                self._failure = error

    def _try_run(self, node: Node) -> bool:
        """Run the node if it can run yet."""
        sizes = sizes_in(tuple([x.shape for x in node.outputs]))
        needed = node.size_names.union(*[names_in(size) for size in sizes if type(size.expression) is not str])
        if not (all(x in self._arrays for x in node.inputs) and needed <= self._sizes.keys()):
            return False
        results = run_node(node, [self._arrays[x] for x in node.inputs], self._sizes)
        with self._changed:
            self._arrays.update(zip(node.outputs, results))
            self._uses.subtract(node.inputs)
            for x in (*node.inputs, *node.outputs):
                if not self._uses[x]:
                    self._arrays.pop(x, None)
            self._changed.notify_all()
        return True


def _named(what: str, values: dict[str, Value], name: str) -> Value:
    if name not in values:
        raise KeyError(f"the graph has no {what} {name!r}; it has {', '.join(map(repr, values)) or 'none'}")
    return values[name]
