"""`check_op`: everything that an op promises, checked at one set of inputs."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import random
from ..autograd.custom_rules import NoSecondDerivative
from ..autograd.modes import enable_grad, holding
from ..autograd.trace import TRACE, Trace
from ..compiler.frontend.dispatch import jit
from ..core import dtypes, pytree
from ..core.devices import CPU
from ..core.errors import GradientError
from ..core.op import Array, Op, Spec
from ..core.safeguards import WritesArgument
from ..graph.editing import Graph
from ..graph.file import Unsavable
from ..tensors.creation import asarray
from ..tensors.tensor import Tensor, independent, wrap
from ..transforms.derivatives import vjp
from ..transforms.forward import jvp
from ..transforms.inline import obstacle_to
from ..transforms.vmap import vmap
from .checker import gradcheck
from .numerics.subject import epsilon

Arrays = Sequence[NDArray[Any]]


@dataclass(frozen=True, repr=False)
class Checked:
    """The properties that `check_op` found to hold, why others were skipped, and why custom ops are called back."""

    passed: tuple[str, ...]
    skipped: dict[str, str]
    called_back: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        skipped = [f"skipped {name}: {reason}" for name, reason in self.skipped.items()]
        called_back = [f"{name} is called back: {reason}" for name, reason in self.called_back.items()]
        return "\n".join([f"passed: {', '.join(self.passed)}", *skipped, *called_back])


class _Skip(Exception):
    """Raised for a property that the op does not promise."""


class _CustomOps(Trace):
    """Notes the custom ops that a function applies, with the shapes and types of their operands."""

    is_observer = gives_values = True

    def __init__(self) -> None:
        super().__init__(TRACE.get())
        self.uses: dict[str, tuple[Op, list[Any]]] = {}

    def intercept(self, op: Op, inputs: Sequence[Array]) -> Any:
        if op._is_custom and not op._file_name:
            self.uses[op._name] = op, [Spec(x.shape, x.dtype) if hasattr(x, "dtype") else x for x in inputs]
        return super().intercept(op, inputs)

    def for_callback(self) -> Trace | None:
        return self.outer and self.outer.for_callback()

    def called_back(self) -> dict[str, str]:
        reasons = {name: obstacle_to(*use) for name, use in self.uses.items() if not use[0].inline}
        return {name: reason for name, reason in reasons.items() if reason}


@enable_grad()
def check_op(op: Callable[..., Any], *inputs: Any, reference: Callable[..., Any] | None = None) -> Checked:
    """Check the whole contract of an op or function at `inputs`, and its values against a NumPy `reference`.

    The first property that fails raises an `AssertionError` that names it; for a derivative, a `GradientError`.
    The result lists what `.passed`, what was `.skipped` because the op does not promise it, and why any custom op is
    `.called_back` and not compiled.

    >>> mg.testing.check_op(mg.tanh, np.array([0.5, -1.0]), reference=np.tanh)
    passed: values, arguments untouched, first derivative, second derivative, jvp, strided inputs, vmap, jit, graph
    """
    contract = _Contract(op, inputs, reference)
    checks = {
        "values": contract.values,
        "arguments untouched": contract.arguments_untouched,
        "first derivative": contract.first_derivative,
        "second derivative": contract.second_derivative,
        "jvp": contract.jvp,
        "strided inputs": contract.strided_inputs,
        "vmap": contract.vmap,
        "jit": contract.jit,
        "graph": contract.graph,
    }
    name, skipped = getattr(op, "__name__", type(op).__name__), {}
    for label, check in checks.items():
        try:
            with np.errstate(all="ignore"):
                check()
        except _Skip as skip:
            skipped[label] = str(skip)
        except NoSecondDerivative:
            skipped[label] = "a backward rule works on arrays only"
        except GradientError as error:
            message = f"{name} fails the check of {label}: {error.report.message}"
            raise GradientError(replace(error.report, message=message)) from None
        except Exception as error:
            label = "arguments untouched" if isinstance(error, WritesArgument) else label
            raise AssertionError(f"{name} fails the check of {label}: {error}") from error
        finally:
            contract.rewind()
    passed = tuple([label for label in checks if label not in skipped])
    return Checked(passed, skipped, contract.custom_ops.called_back())


class _Contract:
    """An op as a function of the arrays among its inputs, with a method for each property."""

    def __init__(self, op: Callable[..., Any], inputs: Sequence[Any], reference: Callable[..., Any] | None) -> None:
        if isinstance(op, type):
            raise TypeError(f"check_op needs an instance, such as {op.__name__}(), not the class")
        self._leaves, self._structure = pytree.flatten(tuple(inputs), opens=pytree.never)
        gpu = next((x.device for x in self._leaves if isinstance(x, Tensor) and x.device != CPU), None)
        self._op, self._reference = _by_way_of(gpu, op) if gpu else op, reference
        self._places = [at for at, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor | np.ndarray)]
        if not self._places:
            raise TypeError("check_op needs at least one tensor or array among the inputs")
        self._arrays = [asarray(self._leaves[at]).numpy().copy() for at in self._places]
        self._floats = [at for at, x in enumerate(self._arrays) if dtypes.is_differentiable(x.dtype)]
        self._seed = random.get_state()
        self._is_differentiable = self._draws = False  # `values` finds out
        self.custom_ops = _CustomOps()  # `arguments_untouched` finds them
        self._weigh: Callable[[Array], Any] = _weights

    def rewind(self) -> None:
        """Make `mg.random` repeat its draws."""
        random.set_state(self._seed)

    def _arguments(self, arrays: Sequence[Array]) -> Any:
        given = dict(zip(self._places, arrays))
        return pytree.unflatten(self._structure, [given.get(at, leaf) for at, leaf in enumerate(self._leaves)])

    def _results(self, *inputs: Array) -> list[Tensor]:
        results = pytree.flatten(self._op(*self._arguments([independent(asarray(x)) for x in inputs])))[0]
        return [asarray(y) for y in results if y is not None]

    def _of_floats(self, inputs: Sequence[Array]) -> tuple[Callable[..., list[Tensor]], list[Array]]:
        """The float results as a function of the float inputs, and those inputs."""

        def function(*floats: Tensor) -> list[Tensor]:
            given = dict(zip(self._floats, floats))
            results = self._results(*[given.get(at, x) for at, x in enumerate(inputs)])
            return [y for y in results if dtypes.is_differentiable(y.dtype)]

        return function, [inputs[at] for at in self._floats]

    def _outcome(self, *inputs: Array) -> dict[str, Tensor]:
        """The results and the gradients, by name."""
        outcome = {f"result {at}": y for at, y in enumerate(self._results(*inputs))}
        if self._is_differentiable:
            function, floats = self._of_floats(inputs)
            results, pullback = vjp(function, *floats)
            gradients = pullback([self._weigh(y) + y / (1 + abs(y)) for y in results])  # these differ by example too
            outcome |= {f"the gradient of input {self._places[at]}": g for at, g in zip(self._floats, gradients)}
        return outcome

    def _expected(self, arrays: Arrays) -> dict[str, Tensor]:
        self.rewind()
        outcome = self._outcome(*_tensors(arrays))
        self.rewind()
        return outcome

    def _require_gradient(self) -> None:
        if not self._is_differentiable:
            raise _Skip("there is no float input and result to differentiate")

    def arguments_untouched(self) -> None:
        tensors = _tensors(self._arrays)
        with holding(TRACE, self.custom_ops):
            self._op(*self._arguments(tensors))
        for at, x, before in zip(self._places, tensors, self._arrays):
            _compare(f"after the call, input {at}", x.numpy(), before, "before it", 0)

    def values(self) -> None:
        results = self._results(*self._arrays)
        self._is_differentiable = bool(self._floats) and any(dtypes.is_differentiable(y.dtype) for y in results)
        self._draws = not np.array_equal(random.get_state().numpy(), self._seed.numpy())
        if self._reference is None:
            raise _Skip("no reference was given")
        self.rewind()
        answer = self._reference(*self._arguments([x.copy() for x in self._arrays]))
        wanted = [asarray(y if hasattr(y, "shape") else np.array(y)).numpy() for y in pytree.flatten(answer)[0]]
        if len(results) != len(wanted):
            raise AssertionError(f"it has {len(results)} results, but the reference has {len(wanted)}")
        for at, (y, expected) in enumerate(zip(results, wanted)):
            tolerance = self._coarsest(y, expected) ** 0.6  # the method may be another
            _compare(f"result {at}", y.numpy(), expected, "in the reference", tolerance)

    def first_derivative(self) -> None:
        self._require_gradient()
        if not self._is_plainly_right(*self._of_floats(self._arrays)):
            gradcheck(self._op, *self._arguments(_tensors(self._arrays)))

    def second_derivative(self) -> None:
        self._require_gradient()
        function, floats = self._of_floats(self._arrays)

        def gradients(*inputs: Tensor) -> Any:
            # Cotangents that vary with the results test the rule's dependence on `grad` as well.
            results, pullback = vjp(function, *inputs)
            return pullback([_weights(y) + y / (1 + y * y) for y in results])

        grads, pullback = vjp(gradients, *floats)
        pullback(grads)  # a rule that has no derivative says so here
        if not self._is_plainly_right(gradients, floats):
            gradcheck(gradients, *_tensors(floats))

    def _is_plainly_right(self, function: Callable[..., Any], floats: Arrays) -> bool:
        """Whether central differences in random directions match to seven digits, so `gradcheck` is needless."""
        step, rng = 1e-5, np.random.default_rng(0)

        def signed(like: Array) -> NDArray[Any]:
            sizes = rng.choice([-1, 1], like.shape) * rng.uniform(1, 2, like.shape)
            return np.array(sizes * np.exp(1j * rng.uniform(0.4, 1.2, like.shape)) if like.dtype.kind == "c" else sizes)

        def moved(at: int, change: NDArray[Any]) -> list[Tensor]:
            return list(function(*_tensors([*floats[:at], floats[at] + change, *floats[at + 1 :]])))

        results, pullback = vjp(lambda *inputs: list(function(*inputs)), *floats)
        has_parameters = any(y.requires_grad for y in results)
        if self._draws or has_parameters or any(x.dtype.char not in "dD" for x in (*floats, *results)):
            return False
        weights = list(map(signed, results))
        for cotangents in (weights, [-1000 * each for each in weights]):  # a rule may mistreat a sign or a size
            for at, gradient in enumerate(pullback(cotangents)):
                terms = _products([gradient], [direction := signed(gradient)])
                above, below = (_products(moved(at, way * direction), cotangents) for way in (step, -step))
                # Each element must count enough that a small error in it alone would show.
                smallest = np.min(abs(terms), where=terms != 0, initial=np.inf) if terms.any() else 0
                tolerance = min(1e-7 * np.max(abs(terms), initial=0), 1e-4 * smallest)
                if not abs((above - below).sum() / (2 * step) - terms.sum()) <= tolerance:
                    return False
        return True

    def jvp(self) -> None:
        """The JVP must be the transpose of the VJP."""
        self._require_gradient()
        function, floats = self._of_floats(self._arrays)
        tangents = [_weights(x) ** 3 for x in floats]
        results, pushed = jvp(function, floats, tangents)
        self.rewind()
        cotangents = [_weights(y) for y in results]
        pulled = vjp(function, *floats)[1](cotangents)
        forward, backward = _products(pushed, cotangents), _products(pulled, tangents)
        tolerance = _tolerance(self._coarsest(*results))
        if not abs(forward.sum() - backward.sum()) <= tolerance * (1 + abs(forward).sum() + abs(backward).sum()):
            raise AssertionError(f"one derivative is {forward.sum():.6g} by jvp, but {backward.sum():.6g} by backward")

    def strided_inputs(self) -> None:
        expected = self._expected(self._arrays)
        self._compare_all(self._outcome(*[wrap(_strided(x)) for x in self._arrays]), expected, "on contiguous inputs")

    def vmap(self) -> None:
        """`vmap` must match a loop, with each input batched alone, and with all."""
        if self._draws:
            raise _Skip("it draws random numbers, which differ by example")
        everything, first = tuple(range(len(self._arrays))), self._expected(self._arrays)
        for chosen in dict.fromkeys([everything, *[(at,) for at in everything]]):
            examples = self._examples(chosen, first)
            columns = zip(*[arrays for arrays, _ in examples])
            batch = [asarray(np.stack(column) if at in chosen else column[0]) for at, column in enumerate(columns)]
            looped = {name: asarray(np.stack([each[name].numpy() for _, each in examples])) for name in first}
            axes = tuple([0 if at in chosen else None for at in everything])
            self._compare_all(vmap(self._outcome, axes)(*batch), looped, "in a loop")

    def jit(self) -> None:
        """`jit` must match eager mode, at the traced inputs and at others. A custom op is tried in each way to run."""
        calls: list[None] = []

        def with_an_effect(*inputs: Array) -> dict[str, Tensor]:
            calls.append(None)
            return self._outcome(*inputs)

        first = self._expected(self._arrays)
        for function in [self._outcome, with_an_effect] if self.custom_ops.uses else [self._outcome]:
            compiled = jit(function, strict=True)
            for arrays, expected in self._examples(range(len(self._arrays)), first):
                self.rewind()
                self._compare_all(compiled(*_tensors(arrays)), expected, "in eager mode")

    def graph(self) -> None:
        """A graph of the op, saved and loaded, must give the same bits; but a traced `backward` may round otherwise."""
        self._weigh = lambda y: 1  # in a graph, the data may decide a result's size
        first, file = self._expected(self._arrays), io.BytesIO()
        graph = Graph.trace(self._outcome, *self._arrays)
        try:
            graph.save(file)
        except Unsavable as error:
            raise _Skip(str(error)) from None
        ops = [node.op for node in graph._form.nodes]
        for op in ops:  # which grows
            ops.extend(setting for setting in op._settings if isinstance(setting, Op))
        loaded = Graph.load(io.BytesIO(file.getvalue()), ops=[type(op) for op in ops])
        for arrays, expected in self._examples(range(len(self._arrays)), first):
            self.rewind()
            for name, y in loaded.run(*arrays).items():
                is_traced = self.custom_ops.uses and not name.startswith("result")
                tolerance = _tolerance(self._coarsest(y)) if is_traced else 0
                _compare(name, y, expected[name].numpy(), "in eager mode", tolerance)

    def _compare_all(self, actual: dict[str, Tensor], expected: dict[str, Tensor], where: str) -> None:
        for name, y in expected.items():
            if actual[name].dtype != y.dtype:
                raise AssertionError(f"{name} has type {actual[name].dtype}, but {y.dtype} {where}")
            _compare(name, actual[name].numpy(), y.numpy(), where, _tolerance(self._coarsest(y)))

    def _coarsest(self, *results: Array) -> float:
        """The rounding to expect in these results, which are no finer than the inputs. Integers have none."""
        own = max(_eps(y.dtype) for y in results)
        return own and max(own, *[_eps(x.dtype) for x in self._arrays])

    def _examples(self, chosen: Sequence[int], like: dict[str, Tensor]) -> list[tuple[Arrays, dict[str, Tensor]]]:
        """The inputs with their outcome, `like`; then other values for the chosen, if the results keep their shapes."""
        found: list[tuple[Arrays, dict[str, Tensor]]] = [(self._arrays, like)]
        for change in (np.flip, _shrunk):
            arrays = [np.array(change(x), x.dtype) if at in chosen else x for at, x in enumerate(self._arrays)]
            with suppress(Exception):  # they may be outside its domain
                outcome = self._expected(arrays)
                if [y.shape for y in outcome.values()] == [y.shape for y in like.values()]:
                    found.append((arrays, outcome))
        return found


def _by_way_of(device: str, op: Callable[..., Any]) -> Callable[..., Any]:
    """`op` run on `device`, as a function of tensors on the host, where the checks work."""

    def moved(values: Any, target: str) -> Any:
        return pytree.map_leaves(lambda x: x.to(target) if isinstance(x, Tensor) else x, values)

    return lambda *inputs: moved(op(*moved(inputs, device)), CPU)


def _tensors(arrays: Arrays) -> list[Tensor]:
    return [Tensor(x) for x in arrays]


def _shrunk(x: NDArray[Any]) -> NDArray[Any]:
    return x * 0.9 if dtypes.is_differentiable(x.dtype) else x


def _weights(like: Array) -> NDArray[Any]:
    angles = (1 + np.arange(like.size)).reshape(like.shape)
    return np.array(np.exp(1j * angles) if like.dtype.kind == "c" else np.cos(angles), like.dtype)


def _products(tensors: Sequence[Tensor], weights: Arrays) -> NDArray[Any]:
    pairs = [(x.numpy().astype(complex), w.astype(complex)) for x, w in zip(tensors, weights)]
    return np.concatenate([np.ravel(x.real * w.real + x.imag * w.imag) for x, w in pairs])


def _strided(x: NDArray[Any]) -> NDArray[Any]:
    """A copy of `x` with negative, non-contiguous strides, in Fortran order."""
    view = np.flip(np.zeros((2, *x.shape), x.dtype, order="F"))[0, ...]
    view[...] = x
    return view


def _eps(dtype: Any) -> float:
    return epsilon(dtype) if dtypes.is_differentiable(dtype) else 0


def _tolerance(eps: float) -> float:
    """The relative difference that another order of the same arithmetic may make."""
    return float(min(100 * eps, eps**0.6))


def _compare(name: str, actual: NDArray[Any], expected: NDArray[Any], where: str, tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {actual.shape}, but {expected.shape} {where}")
    agree = (actual == expected) | ((actual != actual) & (expected != expected))
    if tolerance:
        a, b = actual.astype(complex), expected.astype(complex)
        largest = np.max(abs(b), where=np.isfinite(b), initial=1)  # small elements may be what large ones left over
        agree |= np.isclose(a, b, rtol=tolerance, atol=tolerance * largest / 5)
    if not agree.all():
        at = tuple(np.argwhere(~agree)[0].tolist())
        raise AssertionError(f"{name} is {actual[at]} at {list(at)}, but {expected[at]} {where}")
