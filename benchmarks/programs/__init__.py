"""Many kinds of work, each written once for all frameworks. A program takes an adapter, and optionally other sizes."""

from collections.abc import Callable
from inspect import signature

from .images import mobilenet, resnet, unet
from .language import attention_long, decode, llama, ragged
from .mathematics import fft, gp, per_example, pinn, small_linalg
from .networks import custom_op, gnn, mlp_wide, moe, ranking, recommender
from .parts import Program
from .recurrences import garch, hmm, kalman, neurons, ode, scalar, springs

PROGRAMS: dict[str, Callable[..., Program]] = {
    program.__name__.replace("_", "-"): program
    for program in [
        *(resnet, mobilenet, unet, llama, attention_long, gnn, recommender, moe, pinn, per_example, ranking),
        *(mlp_wide, custom_op, gp, small_linalg, ragged, fft),
        *(ode, hmm, kalman, neurons, scalar, decode, springs, garch),
    ]
}


def size_of(name: str, size: str) -> int:
    """One of the sizes at which a program is timed."""
    return signature(PROGRAMS[name]).parameters[size].default
