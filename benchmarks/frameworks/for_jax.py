"""The adapter of JAX, always under `jax.jit`."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from .base import Framework, Function


class Jax(Framework):
    """Layers as in Flax: NHWC, and inputs first. They read `weights`, where a traced function puts its arguments."""

    channel, space, has_scan = 3, (1, 2), True

    def __init__(self, compiled: bool) -> None:
        import jax
        import jax.scipy.linalg
        import optax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)
        super().__init__(compiled)
        self.jax, self.optax, self.statistics = jax, optax, []
        self.xp, self.func, self.numpy = jax.numpy, jax, np.asarray
        self.scan, self.topk, self.segment_sum = jax.lax.scan, jax.lax.top_k, jax.ops.segment_sum
        self.take_along_axis, self.logsumexp = jax.numpy.take_along_axis, jax.nn.logsumexp
        self.grad, self.nested_grad = jax.grad, partial(jax.grad, has_aux=True)
        self.F = SimpleNamespace(
            **{name: getattr(jax.nn, name) for name in ("relu", "silu", "softplus", "softmax", "log_softmax")},
            one_hot=jax.nn.one_hot,
            hardswish=jax.nn.hard_swish,
            hardsigmoid=jax.nn.hard_sigmoid,
            gelu=partial(jax.nn.gelu, approximate=False),
            mse_loss=lambda x, y: optax.squared_error(x, y).mean(),
            cross_entropy=lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x, y).mean(),
            binary_cross_entropy_with_logits=lambda x, y: optax.sigmoid_binary_cross_entropy(x, y).mean(),
        )

    def array(self, value: np.ndarray) -> Any:
        """An array of four axes is a batch of images."""
        return self.xp.asarray(value.transpose(0, 2, 3, 1) if value.ndim == 4 else value)

    def parameter(self, value: np.ndarray) -> Function:
        at = len(self.weights)
        self.weights.append(self.xp.asarray(value))
        return lambda: self.weights[at]

    def biased(self, function: Function, outputs: int, bias: bool = True) -> Function:
        if not bias:
            return function
        shift = self.parameter(np.zeros(outputs, np.float32))
        return lambda x: function(x) + shift()

    def affine(self, function: Function, width: int, bias: bool = True) -> Function:
        scale = self.parameter(np.ones(width, np.float32))
        return self.biased(lambda x: function(x) * scale(), width, bias)

    def linear(self, inputs: int, outputs: int, bias: bool = True) -> Function:
        weight = self.parameter(self.draw(outputs, inputs).T)
        flat = self.biased(lambda x: x @ weight(), outputs, bias)
        return lambda x: flat(x.reshape(-1, inputs)).reshape(*x.shape[:-1], outputs)

    def embedding(self, rows: int, width: int) -> Function:
        table = self.parameter(self.draw(rows, width))
        return lambda ids: table()[ids]

    def gru(self, width: int) -> Function:
        xp, sigmoid = self.xp, self.jax.nn.sigmoid
        of_input, of_state = self.linear(width, 3 * width), self.linear(width, 3 * width)

        def forward(x: Any) -> Any:
            def cell(
                h: Any, gates: Any
            ) -> Any:  # made anew for each trace, since `scan` remembers the weights that it closes over
                (reset, keep, new), (reset_h, keep_h, new_h) = xp.split(gates, 3, 1), xp.split(of_state(h), 3, 1)
                new = xp.tanh(new + sigmoid(reset + reset_h) * new_h)
                h = new + sigmoid(keep + keep_h) * (h - new)
                return h, h

            return self.scan(cell, xp.zeros_like(x[0]), of_input(x))[1]

        return forward

    def conv(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, bias: bool = True
    ) -> Function:
        weight = self.parameter(self.draw(outputs, inputs // groups, kernel, kernel).transpose(2, 3, 1, 0))
        convolve, padding = self.jax.lax.conv_general_dilated, [(kernel // 2, kernel // 2)] * 2
        settings = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
        return self.biased(lambda x: convolve(x, weight(), (stride, stride), padding, **settings), outputs, bias)

    def conv_transpose(self, inputs: int, outputs: int) -> Function:
        weight = self.parameter(self.draw(inputs, outputs, 2, 2).transpose(2, 3, 0, 1)[::-1, ::-1])
        return self.biased(lambda x: self.jax.lax.conv_transpose(x, weight(), (2, 2), "VALID"), outputs)

    def standardize(self, x: Any, axes: Any) -> Any:
        mean = x.mean(axes, keepdims=True)
        variance = (x * x).mean(axes, keepdims=True) - mean * mean
        return (x - mean) * self.jax.lax.rsqrt(variance + 1e-5), mean, variance

    def batch_norm(self, channels: int) -> Function:
        at = len(self.statistics)
        self.statistics.append((self.xp.zeros(channels), self.xp.ones(channels)))

        def normalize(x: Any) -> Any:
            x, *moments = self.standardize(x, (0, 1, 2))
            self.statistics[at] = tuple(0.9 * old + 0.1 * new.ravel() for old, new in zip(self.statistics[at], moments))
            return x

        return self.affine(normalize, channels)

    def group_norm(self, groups: int, channels: int) -> Function:
        def normalize(x: Any) -> Any:
            return self.standardize(x.reshape(len(x), -1, groups, channels // groups), (1, 3))[0].reshape(x.shape)

        return self.affine(normalize, channels)

    def layer_norm(self, width: int) -> Function:
        return self.affine(lambda x: self.standardize(x, -1)[0], width)

    def rms_norm(self, width: int) -> Function:
        return self.affine(lambda x: x * self.jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5), width, bias=False)

    def upsample(self, x: Any) -> Any:
        return x.repeat(2, 1).repeat(2, 2)

    def attention(self, q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False) -> Any:
        return self.jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal)

    def unstack(self, x: Any, axis: int) -> Any:
        return self.xp.unstack(x, axis=axis)

    def put(self, cache: Any, at: Any, value: Any) -> Any:
        return cache.at[:, at].set(value)

    def rows(self, x: Any, indices: Any) -> Any:
        return x[indices]

    def solve_lower(self, a: Any, b: Any) -> Any:
        return self.jax.scipy.linalg.solve_triangular(a, b, lower=True)

    def custom(self, value: Function, slope: Function) -> Function:
        op = self.jax.custom_vjp(lambda x: value(self.xp, x))
        op.defvjp(lambda x: (value(self.xp, x), x), lambda x, grad: (grad * slope(self.xp, x),))
        return op

    def chain(self, update: Function, state: Any) -> Function:
        update = self.jax.jit(update, donate_argnums=0)

        def step(*batch: Any) -> Any:
            nonlocal state
            state, result = update(state, *batch)
            return result

        return step

    def trainer(
        self, loss_of: Function, kind: str = "Adam", lr: float = 0.001, clip: float | None = None, **settings: Any
    ) -> Function:
        optax = self.optax
        optimizer = getattr(optax, kind.lower())(lr, **settings)
        if clip:
            optimizer = optax.chain(optax.clip_by_global_norm(clip), optimizer)

        def objective(weights: Any, statistics: Any, batch: Any) -> Any:
            self.weights, self.statistics = weights, list(statistics)
            return loss_of(*batch), self.statistics

        def update(state: Any, *batch: Any) -> Any:
            weights, statistics, moments = state
            (loss, statistics), grads = self.jax.value_and_grad(objective, has_aux=True)(weights, statistics, batch)
            changes, moments = optimizer.update(grads, moments, weights)
            return (optax.apply_updates(weights, changes), statistics, moments), loss

        return self.chain(update, (self.weights, self.statistics, optimizer.init(self.weights)))

    def inference(self, function: Function) -> Function:
        def with_weights(weights: Any, *inputs: Any) -> Any:
            self.weights = weights
            return function(*inputs)

        jitted, weights = self.jax.jit(with_weights), self.weights
        return lambda *inputs: jitted(weights, *inputs).block_until_ready()  # no state ties a call to the one before
