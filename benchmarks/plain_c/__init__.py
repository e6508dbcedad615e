"""The forward pass of two loops, under `mg.jit` and in plain C. The C is compiled for its sizes, as the other is."""

import ctypes
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..frameworks import Function, Minigrad
from ..programs import PROGRAMS, size_of
from ..runner import Noted
from ..trial import Trial, prepare_process

LOOPS = {"hmm": ("batch", "states", "symbols", "steps"), "kalman": ("size", "observed", "steps")}


class _Untrained(Minigrad):
    """An adapter whose step only gives the loss."""

    def trainer(self, loss_of: Function, **_: Any) -> Function:
        return self.inference(loss_of)


class _Pointers:
    """As much of an adapter as a `Trial` needs."""

    numpy = staticmethod(np.float32)

    def array(self, value: np.ndarray) -> ctypes.c_void_p:
        return np.array(value, order="C").ctypes.data_as(ctypes.c_void_p)  # which keeps the array alive

    def explain(self) -> str:
        return ""


def _compile(name: str, sizes: dict[str, int]) -> Function:
    macros = [f"-D{size.upper()}={sizes.get(size, size_of(name, size))}" for size in LOOPS[name]]
    with TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}.so"
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *macros, source, "-o", library, "-lm"]
        subprocess.run(command, check=True)
        loss = ctypes.CDLL(library).loss
    loss.restype = ctypes.c_float
    return loss


def _jitted(name: str, **sizes: int) -> Trial:
    framework = _Untrained(compiled=True)
    return Trial(framework, PROGRAMS[name](framework, **sizes))


def _in_c(name: str, **sizes: int) -> Trial:
    """`loss` in C takes the program's weights, in the order in which it makes them, and then its batch."""
    source, pointers, loss = _Untrained(compiled=False), _Pointers(), _compile(name, sizes)
    _, draw = PROGRAMS[name](source, **sizes)
    weights = [pointers.array(weight.numpy()) for weight in source.weights]
    return Trial(pointers, (lambda *batch: loss(*weights, *batch), draw))


FORWARD = {"mg.jit": _jitted, "C": _in_c}


def stages(name: str, contender: str, burst: float) -> Iterator[Noted]:
    prepare_process()
    yield from FORWARD[contender](name).stages(burst)
