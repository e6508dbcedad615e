"""Score gradient checkers, each with its defaults, on wrong and on hard gradients: python -m benchmarks.checkers"""

import time
import warnings
from collections import Counter

import numpy as np
from ml_dtypes import bfloat16

from minigrad.testing.checker import gradcheck

from .gradient_cases import CASES, Case
from .report import table

SEEDS = 3


def with_minigrad(case: Case, inputs: tuple, seed: int) -> str:
    return gradcheck(case.forward, *inputs, vjp=case.backward, seed=seed, raises=False).verdict


def with_torch(case: Case, inputs: tuple, seed: int) -> str:
    """The case as a `torch.autograd.Function`."""
    import torch

    def to_torch(array):
        array = np.asarray(array)
        return torch.tensor(array.astype(np.float32)).bfloat16() if array.dtype == bfloat16 else torch.tensor(array)

    def to_numpy(tensor):
        tensor = tensor.detach()
        return tensor.float().numpy().astype(bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            return to_torch(case.forward(*map(to_numpy, tensors)))

        @staticmethod
        def backward(ctx, grad):
            return tuple(map(to_torch, case.backward(*map(to_numpy, (grad, *ctx.saved_tensors)))))

    torch.manual_seed(seed)
    tensors = [to_torch(x).requires_grad_() for x in inputs]
    return "pass" if torch.autograd.gradcheck(Function.apply, tensors, raise_exception=False) else "fail"


def with_jax(case: Case, inputs: tuple, seed: int) -> str:
    """The case as a `jax.custom_vjp`, in 64-bit mode, and in reverse mode only, since it has no forward rule."""
    import jax
    from jax.test_util import check_grads

    @jax.custom_vjp
    def function(*arrays):
        return jax.numpy.asarray(case.forward(*map(np.asarray, arrays)))

    function.defvjp(
        lambda *arrays: (function(*arrays), arrays),
        lambda arrays, grad: tuple(map(jax.numpy.asarray, case.backward(*map(np.asarray, (grad, *arrays))))),
    )
    with jax.enable_x64():
        try:
            check_grads(function, tuple(map(jax.numpy.asarray, inputs)), order=1, modes=["rev"])
        except AssertionError:
            return "fail"
    return "pass"


CHECKERS = {"mg.gradcheck": with_minigrad, "torch.autograd.gradcheck": with_torch, "jax check_grads": with_jax}


def score(checker, cases: list[Case]) -> list[str]:
    verdicts = Counter()
    start = time.perf_counter()
    for case in cases:
        for seed in range(SEEDS):
            verdicts[case.correct, checker(case, case.inputs(np.random.default_rng(seed)), seed)] += 1
    right = SEEDS * sum(case.correct for case in cases)
    return [
        f"{verdicts[False, 'fail']} of {SEEDS * len(cases) - right}",
        f"{verdicts[True, 'fail']} of {right}",
        str(verdicts[False, "inconclusive"] + verdicts[True, "inconclusive"]),
        f"{time.perf_counter() - start:.0f}",
    ]


def bug_with_minigrad(bug, wrong: bool) -> str:
    return gradcheck(bug.build(wrong), *bug.inputs(), order=bug.order, raises=False).verdict


def bug_with_torch(bug, wrong: bool) -> str:
    """In float64, which it is made for, and with its checks of forward mode and second derivatives where needed."""
    import torch

    inputs = [x.to(torch.promote_types(x.dtype, torch.float64)).requires_grad_() for x in bug.inputs()]
    try:
        torch.autograd.gradcheck(bug.build(wrong), inputs, check_forward_ad=bug.has_jvp)
        if bug.order > 1:
            torch.autograd.gradgradcheck(bug.build(wrong), inputs, check_fwd_over_rev=bug.has_jvp)
    except RuntimeError:
        return "fail"
    return "pass"


def score_on_reports(checker) -> list[str]:
    import torch

    from .reported_bugs import BUGS

    def verdict(bug, wrong: bool) -> str:
        torch.manual_seed(0)
        return checker(bug, wrong)

    missed = [f"{bug.name} ({found})" for bug in BUGS if (found := verdict(bug, True)) != "fail"]
    rejected = [f"{bug.name} ({found})" for bug in BUGS if (found := verdict(bug, False)) != "pass"]
    counts = f"{len(BUGS) - len(missed)} of {len(BUGS)}", f"{len(rejected)} of {len(BUGS)}"
    return [*counts, ", ".join(missed), ", ".join(rejected)]


def main() -> None:
    warnings.simplefilter("ignore")  # PyTorch warns about every input that is not float64
    in_float64 = [case for case in CASES if case.inputs(np.random.default_rng(0))[0].dtype == np.float64]
    rows = [
        [title, name, *score(checker, cases)]
        for title, cases in {"float64": in_float64, "narrower": [c for c in CASES if c not in in_float64]}.items()
        for name, checker in CHECKERS.items()
    ]
    print(
        table([["Inputs", "Checker", "Wrong, caught", "Right, rejected", "Inconclusive", "Seconds"], *rows]), end="\n\n"
    )
    rows = [[name, *score_on_reports(each)] for name, each in zip(CHECKERS, (bug_with_minigrad, bug_with_torch))]
    print(table([["Checker", "Reported bugs caught", "Twins rejected", "Missed", "Rejected"], *rows]))


if __name__ == "__main__":
    main()
