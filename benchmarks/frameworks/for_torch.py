"""The adapter of PyTorch, eager or under `torch.compile`."""

from typing import Any

import numpy as np

from .base import Function
from .taped import Taped


class Torch(Taped):
    def __init__(self, compiled: bool) -> None:
        import torch

        super().__init__(compiled)
        self.xp, self.nn, self.F, self.func = torch, torch.nn, torch.nn.functional, torch.func
        self.unstack, self.take_along_axis = torch.unbind, lambda x, indices, axis: x.gather(axis, indices)
        self.logsumexp = torch.logsumexp

    def array(self, value: np.ndarray) -> Any:
        """An array of four axes is a batch of images, or a filter. oneDNN is fastest with their channels last."""
        tensor = self.xp.tensor(value)
        return tensor.to(memory_format=self.xp.channels_last) if tensor.ndim == 4 else tensor

    def numpy(self, x: Any) -> np.ndarray:
        return x.detach().numpy()

    def layer(self, module: Any) -> Function:
        return super().layer(module.to(memory_format=self.xp.channels_last))

    def jit(self, function: Function) -> Function:
        self.xp.compiler.reset()  # or the workloads before would use up its limit of recompilations
        return self.xp.compile(function) if self.compiled else function

    def rows(self, x: Any, indices: Any) -> Any:
        return x.index_select(0, indices)

    def segment_sum(self, x: Any, segments: Any, count: int) -> Any:
        return x.new_zeros(count, x.shape[1]).index_add_(0, segments, x)

    def solve_lower(self, a: Any, b: Any) -> Any:
        return self.xp.linalg.solve_triangular(a, b, upper=False)

    def grad(self, f: Function) -> Function:
        """By `autograd.grad`, which costs less than `torch.func.grad`."""
        return lambda x: self.xp.autograd.grad(f(x := x.detach().requires_grad_()), x)[0]

    def nested_grad(self, f: Function) -> Function:
        """For an `f` that gives a scalar and something else. The gradient can be differentiated again."""

        def gradient(x: Any) -> Any:
            y, other = f(x := x if x.requires_grad else x.detach().requires_grad_())
            return self.xp.autograd.grad(y, x, create_graph=True)[0], other

        return gradient

    def custom(self, value: Function, slope: Function) -> Function:
        """An elementwise op from `value(xp, x)` and `slope(xp, x)`."""
        torch = self.xp

        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, x: Any) -> Any:
                ctx.save_for_backward(x)
                return value(torch, x)

            @staticmethod
            def backward(ctx: Any, grad: Any) -> Any:
                return grad * slope(torch, *ctx.saved_tensors)

        return Custom.apply

    def inference(self, function: Function) -> Function:
        return self.xp.inference_mode()(function)
