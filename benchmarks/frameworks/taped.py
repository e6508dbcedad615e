"""What the adapters of PyTorch and minigrad share."""

from typing import Any

import numpy as np

from .base import Framework, Function


class Taped(Framework):
    """A framework with `nn` layers, `backward()`, and loops in Python."""

    channel, space, has_scan = 1, (2, 3), False

    def parameter(self, value: np.ndarray) -> Function:
        """A trained array, as a function that gives its present value."""
        self.weights.append(weight := self.nn.Parameter(self.array(value)))
        return lambda: weight

    def layer(self, module: Any) -> Function:
        state = dict(module.state_dict())
        for name, value in state.items():
            if value.ndim > 1:
                state[name] = self.array(self.draw(*value.shape))
            elif name.startswith("bias"):
                state[name] = self.xp.zeros_like(value)
        module.load_state_dict(state)
        self.weights += module.parameters()
        return module

    def linear(self, inputs: int, outputs: int, bias: bool = True) -> Function:
        return self.layer(self.nn.Linear(inputs, outputs, bias))

    def embedding(self, rows: int, width: int) -> Function:
        return self.layer(self.nn.Embedding(rows, width))

    def gru(self, width: int) -> Function:
        """On arrays of (time, batch, width)."""
        layer = self.layer(self.nn.GRU(width, width))
        return lambda x: layer(x)[0]

    def conv(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, bias: bool = True
    ) -> Function:
        return self.layer(self.nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=bias))

    def conv_transpose(self, inputs: int, outputs: int) -> Function:
        return self.layer(self.nn.ConvTranspose2d(inputs, outputs, 2, 2))

    def batch_norm(self, channels: int) -> Function:
        return self.layer(self.nn.BatchNorm2d(channels))

    def group_norm(self, groups: int, channels: int) -> Function:
        return self.layer(self.nn.GroupNorm(groups, channels))

    def layer_norm(self, width: int) -> Function:
        return self.layer(self.nn.LayerNorm(width))

    def rms_norm(self, width: int) -> Function:
        return self.layer(self.nn.RMSNorm(width, 1e-5))

    def upsample(self, x: Any) -> Any:
        return self.F.interpolate(x, scale_factor=2)

    def attention(self, q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False) -> Any:
        """On arrays of (batch, time, heads, width)."""
        shared = q.shape[2] != k.shape[2]
        q, k, v = q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)
        return self.F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=shared).swapaxes(1, 2)

    def topk(self, x: Any, k: int) -> Any:
        return self.xp.topk(x, k)

    def put(self, cache: Any, at: Any, value: Any) -> Any:
        cache[:, at] = value
        return cache

    def scan(self, body: Function, carry: Any, xs: Any = None, length: int | None = None) -> Any:
        outputs = []
        for x in [None] * length if xs is None else xs:
            carry, output = body(carry, x)
            outputs.append(output)
        return carry, None if output is None else self.xp.stack(outputs)

    def jit(self, function: Function) -> Function:
        return function

    def chain(self, update: Function, state: Any) -> Function:
        """A step from `update(state, *batch)`, which gives the next state and a result."""
        update = self.jit(update)

        def step(*batch: Any) -> Any:
            nonlocal state
            state, result = update(state, *batch)
            return result

        return step

    def trainer(
        self, loss_of: Function, kind: str = "Adam", lr: float = 0.001, clip: float | None = None, **settings: Any
    ) -> Function:
        """A step that trains all the weights made so far, and gives the loss."""
        weights, clip_norm = self.weights, self.nn.utils.clip_grad_norm_
        optimizer = getattr(self.xp.optim, kind)(weights, lr=lr, fused=True, **settings)

        def step(*batch: Any) -> Any:
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            if clip:
                clip_norm(weights, clip)
            optimizer.step()
            return loss

        return self.jit(step)
