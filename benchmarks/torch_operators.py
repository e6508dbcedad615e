"""False alarms: `mg.gradcheck` on PyTorch's own operator samples: python -m benchmarks.torch_operators"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db

from minigrad.testing.checker import gradcheck

from .report import table

LARGEST = 2000  # elements in a sample's tensors


def gradient(function, *values) -> list[float]:
    x = torch.tensor(values, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x, materialize_grads=True)[0].tolist()


def unpooled(x):
    return F.max_unpool1d(x[None], torch.tensor([[1, 1]]), 2)


def pooled_with_a_strided_gradient():
    y = F.max_pool3d(torch.ones(2, 2, 2, 2, requires_grad=True), 1)
    try:
        y.backward(torch.ones_like(y, memory_format=torch.channels_last))
    except RuntimeError as error:
        return str(error)


def product_tangent():
    def product(x):
        return x[:1].scatter_reduce(0, torch.tensor([0]), x[1:], "prod")

    return torch.func.jvp(product, (torch.tensor([2.0, 3.0]),), (torch.tensor([1.0, 0.0]),))[1].tolist()


# The failures that are PyTorch's, each shown without the checker: what is asked, what is right, and what PyTorch gives.
BY_HAND = {
    "as_strided_scatter": (
        "the gradient of the sum of [a, b, c] with a overwritten",
        [0, 1, 1],
        lambda: gradient(lambda x: torch.as_strided_scatter(x, torch.zeros(1), (1,), (1,), 0), 1.0, 2.0, 3.0),
    ),
    "native_group_norm": (
        "the gradient of the mean that it returns",
        [0.5, 0.5],
        lambda: gradient(lambda x: torch.native_group_norm(x[None], None, None, 1, 2, 1, 1, 1e-5)[1], 1.0, 2.0),
    ),
    "nn.functional.max_pool3d": ("an unbatched, channels-last gradient", "no error", pooled_with_a_strided_gradient),
    "nn.functional.max_unpool": (
        "the gradient of two values for one place, of which the last stays",
        [0, 1],
        lambda: gradient(unpooled, 1.0, 2.0),
    ),
    "normal": (
        "the gradient of a draw by its mean, which PyTorch defines as 0",
        [1],
        lambda: gradient(lambda mean: torch.normal(mean, 1.0), 0.0),
    ),
    "scatter_reduce.prod": ("the derivative of a * 3, in forward mode", [3], product_tangent),
}


def samples(op, dtype: torch.dtype, count: int) -> Iterator[tuple[int, object]]:
    """So many of an op's samples that are not empty or huge, evenly spread and ending with the last."""

    def size(sample) -> int:
        leaves = torch.utils._pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
        return sum(x.numel() for x in leaves if torch.is_tensor(x) and x.requires_grad)

    torch.manual_seed(0)
    usable = [
        each for each in enumerate(op.sample_inputs("cpu", dtype, requires_grad=True)) if 0 < size(each[1]) <= LARGEST
    ]
    return (usable[at] for at in sorted({len(usable) * (k + 1) // count - 1 for k in range(count)}) if at >= 0)


def check(op, sample):
    """As PyTorch's tests call it: through the wrapper that keeps a matrix symmetric, say, and with their filter."""

    def fn(x, *args, **kwargs):
        return sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, x, *args, **kwargs))

    return gradcheck(fn, sample.input, *sample.args, kwargs=sample.kwargs, raises=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_operators", description=__doc__)
    parser.add_argument("--samples", type=int, default=2, help="for each op and type (default: 2)")
    parser.add_argument("--types", nargs="+", default=["float64", "float32"])
    parser.add_argument("--ops", nargs="+", help="by full name, such as linalg.qr (default: all)")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in options.types:
        dtype, verdicts, start = getattr(torch, name), Counter(), time.process_time()
        ops = [op for op in op_db if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")]
        ops = [op for op in ops if not options.ops or op.full_name in options.ops]
        for op in ops:
            for at, sample in samples(op, dtype, options.samples):
                try:
                    report = check(op, sample)
                    verdict, message = report.verdict, report.message
                except Exception as error:
                    verdict, message = "error", f"{type(error).__name__}: {error}"
                verdicts[verdict] += 1
                verdicts["samples"] += 1
                verdicts["unexplained"] += verdict == "fail" and not op.full_name.startswith(tuple(BY_HAND))
                if verdict != "pass":
                    print(f"{verdict}: {op.full_name}, {name}, sample {at}: {message.splitlines()[0]}", flush=True)
        counts = [
            len(ops),
            *[verdicts[each] for each in ("samples", "pass", "inconclusive", "fail", "unexplained", "error")],
        ]
        rows.append([name, *map(str, counts), f"{time.process_time() - start:.0f}"])
    print(
        "",
        table(
            [
                ["Type", "Ops", "Samples", "Pass", "Inconclusive", "Fail", "Of those, unexplained", "Error", "Seconds"],
                *rows,
            ]
        ),
        sep="\n",
    )
    rows = [[name, what, str(right), str(given())] for name, (what, right, given) in BY_HAND.items()]
    print("", table([["Op", "By hand", "Right", "PyTorch"], *rows]), sep="\n")


if __name__ == "__main__":
    main()
