"""The adapter of minigrad, eager or under `mg.jit`."""

from functools import partial
from typing import Any

import numpy as np

from .base import Function
from .taped import Taped


class Minigrad(Taped):
    def __init__(self, compiled: bool) -> None:
        import minigrad as mg

        super().__init__(compiled)
        self.xp, self.nn, self.F, self.func = mg, mg.nn, mg.nn.functional, mg
        self.array, self.take_along_axis, self.logsumexp = mg.tensor, mg.take_along_axis, mg.logsumexp
        self.grad, self.nested_grad = mg.grad, partial(mg.grad, has_aux=True)
        if compiled:
            self.has_scan, self.scan = True, mg.scan

    def numpy(self, x: Any) -> np.ndarray:
        return x.numpy()

    def unstack(self, x: Any, axis: int) -> Any:
        return self.xp.unstack(x, axis=axis)

    def rows(self, x: Any, indices: Any) -> Any:
        return x[indices]

    def segment_sum(self, x: Any, segments: Any, count: int) -> Any:
        return self.xp.scatter_add(self.xp.zeros((count, x.shape[1])), segments[:, None], x, axis=0)

    def solve_lower(self, a: Any, b: Any) -> Any:
        return self.xp.linalg.solve_triangular(a, b, lower=True)

    def custom(self, value: Function, slope: Function) -> Function:
        class Custom(self.xp.Op):
            def forward(self, x: Any) -> Any:
                return value(np, x)

            def backward(self, grad: Any, out: Any, x: Any) -> Any:
                return grad * slope(np, x)

        return Custom()

    def jit(self, function: Function) -> Function:
        if self.compiled:
            function = self.xp.jit(function)
            self.explain = function.explain
        return function

    def inference(self, function: Function) -> Function:
        return self.jit(self.xp.no_grad()(function))
