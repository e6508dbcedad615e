"""One training step (forward, cross-entropy, backward, Adam) in each framework, imported only when it is used."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .workloads import Arrays, Workload

LEARNING_RATE = 1e-3


class Trainer(NamedTuple):
    step: Callable[[Any, Any], Any]  # gives the loss, which may not be computed yet
    convert: Callable[[Any], Any]  # from a NumPy array
    finish: Callable[[], object] = lambda: None  # waits for all steps, and raises if they must not be reported


def module_step(optimizer: Any, loss_of: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def module_parts(
    lib: Any, workload: Workload, weights: Arrays, device: str = "cpu", wrap: Any = None, **options: bool
) -> tuple[Any, Callable[..., Any]]:
    """The optimizer and the loss function, in minigrad or PyTorch. `wrap` is applied to the model."""
    model, cross_entropy = workload.module(lib).to(device), lib.nn.functional.cross_entropy
    model.load_state_dict({key: lib.tensor(value) for key, value in weights.items()})
    model = wrap(model) if wrap else model
    return lib.optim.Adam(model.parameters(), LEARNING_RATE, **options), lambda x, y: cross_entropy(model(x), y)


def minigrad_eager(workload: Workload, weights: Arrays) -> Trainer:
    import minigrad as mg

    return Trainer(module_step(*module_parts(mg, workload, weights)), mg.tensor)


def minigrad_jit(workload: Workload, weights: Arrays) -> Trainer:
    import minigrad as mg

    step = mg.jit(minigrad_eager(workload, weights).step, strict=True)

    def check_native() -> None:
        if "NumPy" in (explanation := step.explain()) or "a whole call" not in explanation:
            raise RuntimeError(f"part of the step runs in Python or NumPy:\n{explanation}")

    return Trainer(step, mg.tensor, check_native)


def pytorch(workload: Workload, weights: Arrays, *, compiled: bool = False) -> Trainer:
    import torch

    optimizer, loss_of = module_parts(torch, workload, weights, fused=True)
    return Trainer(module_step(optimizer, torch.compile(loss_of) if compiled else loss_of), torch.tensor)


def jax_jit(workload: Workload, weights: Arrays) -> Trainer:
    import jax
    import optax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    optimizer = optax.adam(LEARNING_RATE)

    def loss_of(params: Any, x: Any, y: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(workload.jax_logits(jax, params, x), y).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, x: Any, y: Any) -> tuple[Any, Any, Any]:
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        changes, state = optimizer.update(grads, state)
        return optax.apply_updates(params, changes), state, loss

    params = jax.device_put(workload.jax_params(weights))
    state = jax.jit(optimizer.init)(params)  # one compilation instead of one for each shape

    def step(x: Any, y: Any) -> Any:
        nonlocal params, state
        params, state, loss = update(params, state, x, y)
        return loss

    return Trainer(step, jax.device_put, lambda: jax.block_until_ready(params))


def minigrad_on_gpu(workload: Workload, weights: Arrays, device: str, *, jitted: bool = False) -> Trainer:
    import cupy

    import minigrad as mg

    step = module_step(*module_parts(mg, workload, weights, device))
    wait = cupy.cuda.Device(int(device.partition(":")[2] or 0)).synchronize
    return Trainer(mg.jit(step, strict=True) if jitted else step, partial(mg.tensor, device=device), wait)


def pytorch_on_gpu(workload: Workload, weights: Arrays, device: str) -> Trainer:
    import torch

    torch.backends.cudnn.allow_tf32 = False  # full float32, as ours is
    step = module_step(*module_parts(torch, workload, weights, device, fused=True))
    return Trainer(step, partial(torch.tensor, device=device), partial(torch.cuda.synchronize, device))


GPU_CONTENDERS = {"mg.eager": minigrad_on_gpu, "mg.jit": partial(minigrad_on_gpu, jitted=True), "torch": pytorch_on_gpu}
OURS = {"mg.eager": minigrad_eager, "mg.jit": minigrad_jit}
PEERS = {"torch": pytorch, "torch.compile": partial(pytorch, compiled=True), "jax.jit": jax_jit}
CONTENDERS: dict[str, Callable[[Workload, Arrays], Trainer]] = {**OURS, **PEERS}
