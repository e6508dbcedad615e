"""Time a training step (forward, cross-entropy, backward, Adam; float32) in minigrad, PyTorch and JAX."""

import argparse
import os
import platform
import sys

from . import runner
from .contenders import CONTENDERS, OURS
from .report import report
from .worker import CannotRun
from .workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets (default: 5)")
    parser.add_argument("--burst", type=float, default=0.2, metavar="SECONDS", help="length of a burst (default: 0.2)")
    parser.add_argument("--steps-only", action="store_true", help="leave out the import and the first step")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    contenders = [name for name in CONTENDERS if name in args.contenders]
    compilers = [name for name in ("mg.jit", "jax.jit") if name in contenders and not args.steps_only]
    runner.write_bytecode()
    steps, first_steps = {}, {}
    for name in args.workloads:
        print(f"Timing {name}...", file=sys.stderr)
        try:
            steps[name] = runner.step_times(name, contenders, args.rounds, args.burst)
        except runner.LossesDiffer as error:
            sys.exit(str(error))
        first_steps[name] = runner.first_step_times(name, compilers, args.rounds)
    imports = {} if args.steps_only else runner.import_times(args.rounds)

    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print(report(steps, first_steps, imports))
    if any(
        isinstance(times.get(name), CannotRun) for times in [*steps.values(), *first_steps.values()] for name in OURS
    ):
        sys.exit(1)


if __name__ == "__main__":
    main()
