"""L-BFGS, on all parameters as one vector."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..autograd.modes import enable_grad, no_grad
from ..autograd.trace import TRACE
from ..core.errors import user_line
from ..core.op import Array
from ..ops.base.operands import cast, widen
from ..tensors.tensor import Tensor, wrap
from .line_search import Point, strong_wolfe
from .optimizer import Group, Optimizer, Params, numbers_in_order
from .precision import MASTER, unrounded

_VECTORS, _HISTORIES = ("d", "prev_flat_grad"), ("old_dirs", "old_stps", "ro")


def _flat(tensors: list[Tensor]) -> Array:
    """All elements in one real vector, where a complex one takes two places."""
    vectors = [widen(tensor._value()).ravel() for tensor in tensors]
    return np.concatenate([x.view(x.real.dtype) for x in vectors])


def _largest(vector: Array) -> float:
    return float(np.abs(vector).max()) if vector.size else 0.0


def _update_history(state: dict[str, Any], grad: Array, size: int) -> None:
    """Add the latest curvature pair to the history, if its curvature is positive."""
    move, change = state["d"]._data * state["t"], grad - state["prev_flat_grad"]._data
    if 1e-10 < (curvature := float(move.dot(change))) < np.inf and (length := change.dot(change)) < np.inf:
        for name, item in zip(_HISTORIES, (wrap(change), wrap(move), 1 / curvature)):
            state[name] = [*state[name], item][-size:]
        state["H_diag"] = float(curvature / length)


def _descent(state: dict[str, Any], grad: Array) -> Array:
    """Minus the estimated inverse Hessian times `grad`, by the two-loop recursion."""
    history = [(change._data, move._data, rho) for change, move, rho in zip(*[state[name] for name in _HISTORIES])]
    direction, alphas = -grad, []
    for change, move, rho in reversed(history):
        alphas.append(move.dot(direction) * rho)
        direction -= alphas[-1] * change
    direction *= state["H_diag"]
    for change, move, rho in history:
        direction += (alphas.pop() - change.dot(direction) * rho) * move
    return direction


class LBFGS(Optimizer):
    """Limited-memory BFGS, for a loss without noise. `line_search_fn` is `None` or "strong_wolfe".

    >>> w = nn.Parameter([0.0, 5.0])
    >>> optimizer = mg.optim.LBFGS([w], line_search_fn="strong_wolfe")
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = ((w - 2) ** 2).sum()
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item(), w.round(3).tolist()
    (13.0, [2.0, 2.0])
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        method = {"history_size": history_size, "line_search_fn": line_search_fn}
        super().__init__(params, {"lr": lr, **limits, **tolerances, **method})

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS treats all parameters as one vector, so it takes only one group")
        super().add_param_group(param_group)

    def _check_settings(self, group: Group) -> None:
        for name, least in (("lr", 0), ("history_size", 1)):
            if not group[name] >= least:
                raise ValueError(f"LBFGS: {name} must be at least {least}, not {group[name]}")
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: line_search_fn must be None or 'strong_wolfe', not {group['line_search_fn']!r}")

    def _loaded_group(self, own: Group, saved: Group) -> Group:
        if numbers_in_order([saved], [own]) != list(saved["params"]):
            raise ValueError(
                "LBFGS keeps one vector for all parameters, so give it them in the same order as the one that was "
                f"saved: {saved['param_names']}"
            )
        return super()._loaded_group(own, saved)

    def _loaded(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        if missing := {"func_evals", "n_iter", *(_VECTORS + _HISTORIES if state.get("n_iter") else ())} - state.keys():
            raise ValueError(f"the state dict is from another optimizer than LBFGS: it lacks {sorted(missing)}")
        loaded = super()._loaded(param, {name: value for name, value in state.items() if name != "al"})  # scratch space
        if loaded["n_iter"]:
            like = _flat(self._parameters())
            vectors = [loaded[name] for name in (*_VECTORS, MASTER) if name in loaded]
            for vector in (*vectors, *loaded["old_dirs"], *loaded["old_stps"]):
                if vector.shape != like.shape:
                    raise ValueError(f"the state dict has a vector of shape {vector.shape}, not {like.shape}")
                vector._data = cast(vector._data, like.dtype)
            loaded |= {"t": float(loaded["t"]), "H_diag": float(loaded["H_diag"]), "ro": list(map(float, loaded["ro"]))}
        return loaded

    def _parts(self, vector: Array) -> Iterator[tuple[Tensor, Array]]:
        start = 0
        for param in self._parameters():
            is_complex = param.dtype.kind == "c"
            part = vector[start : (start := start + param.size * (2 if is_complex else 1))]
            yield param, (part[::2] + 1j * part[1::2] if is_complex else part).reshape(param.shape)

    def _position(self, state: dict[str, Any]) -> Array:
        if MASTER not in state:
            return _flat(self._parameters())
        return _flat([wrap(unrounded(param._data, part)) for param, part in self._parts(state[MASTER]._data)])

    @no_grad()
    def _move_to(self, position: Array) -> None:
        for param, part in self._parts(position):
            param._rebind(wrap(part.astype(param.dtype)))

    def _evaluate(self, closure: Callable[[], Any], state: dict[str, Any]) -> tuple[Any, float, Array]:
        """The closure's result, the loss as a float, and the flat gradient."""
        result = enable_grad()(closure)()
        if result is None:
            raise TypeError("LBFGS: the closure must return the loss")
        state["func_evals"] += 1
        grads = [wrap(np.zeros_like(p._data)) if p.grad is None else p.grad for p in self._parameters()]
        return result, float(result.item() if isinstance(result, Tensor) else result), _flat(grads)

    def _probe(self, closure: Callable[[], Any], state: dict[str, Any], origin: Array, step: float) -> Point:
        self._move_to(origin + step * state["d"]._data)
        _, loss, grad = self._evaluate(closure, state)
        return Point(step, loss, float(grad.dot(state["d"]._data)), grad)

    @np.errstate(all="ignore")
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Take up to `max_iter` iterations, and give the loss before them.

        `closure` clears the gradients, computes the loss and its gradients, and returns the loss.
        """
        if trace := TRACE.get():
            trace.refuse(f"it steps LBFGS at {user_line()}, which branches on the loss")
        [group] = self.param_groups
        state = self.state[group["params"][0]]
        state |= {name: state.get(name, 0) for name in ("func_evals", "n_iter")}
        last_evaluation, tolerance = state["func_evals"] + group["max_eval"], group["tolerance_change"]
        first, loss, grad = self._evaluate(closure, state)
        position = self._position(state)
        for remaining in reversed(range(group["max_iter"])):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            step = float(group["lr"])
            if state["n_iter"]:
                _update_history(state, grad, group["history_size"])
            else:
                state |= {name: [] for name in _HISTORIES} | {"H_diag": 1.0}
                step /= max(1.0, float(np.abs(grad).sum()))
            direction = _descent(state, grad)
            state.update(n_iter=state["n_iter"] + 1, d=wrap(direction), t=step, prev_flat_grad=wrap(grad))
            point = start = Point(0.0, loss, float(grad.dot(direction)), grad)
            if start.derivative > -tolerance or not step:
                break

            probe, reach = partial(self._probe, closure, state, position), _largest(direction)
            if group["line_search_fn"]:
                point = strong_wolfe(probe, start, step, last_evaluation - state["func_evals"], 1e-9 / reach)
                state["t"] = step = point.step
            elif remaining:  # or the next call evaluates there
                point = probe(step)
            self._move_to(position := position + step * direction)
            if any(param.dtype.itemsize <= 2 for param in group["params"]):
                state[MASTER] = wrap(position)
            loss, grad = point.loss, point.grad
            has_stalled = step * reach <= tolerance or abs(loss - start.loss) < tolerance
            if has_stalled or state["func_evals"] >= last_evaluation:
                break
        return first
