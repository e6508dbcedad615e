"""Measure minigrad against PyTorch, JAX and its own targets. The report is in Markdown."""

import argparse
import compileall
import os
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from . import (
    breadth,
    cliffs,
    derivatives,
    elementwise,
    gpu,
    growth,
    loading,
    loops,
    memory,
    operators,
    overhead,
    startup,
    steps,
)
from .chart import chart
from .contenders import CONTENDERS
from .programs import PROGRAMS
from .report import Report
from .runner import ResultsDiffer
from .workloads import WORKLOADS

SECTIONS = {
    "steps": ("A training step", steps.section),
    "breadth": ("Many kinds of work", breadth.section),
    "loops": ("Loops", loops.section),
    "cliffs": ("No cliffs", cliffs.section),
    "operators": ("topk, sort and cumsum", operators.section),
    "elementwise": ("Elementwise ops", elementwise.section),
    "loading": ("Loader workers", loading.section),
    "overhead": ("One op on 4x4 tensors", overhead.section),
    "startup": ("Starting up", startup.section),
    "memory": ("Memory", memory.section),
    "growth": ("Ten times the size", growth.section),
    "derivatives": ("Derivatives", derivatives.section),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for name, choices in {"sections": SECTIONS, "workloads": WORKLOADS | PROGRAMS, "contenders": CONTENDERS}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices), help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets (default: 5)")
    parser.add_argument("--burst", type=float, default=0.1, metavar="SECONDS", help="length of a burst (default: 0.1)")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed-ups, in SVG")
    parser.add_argument("--device", default="cpu", help="with cuda or cuda:1, only steps are timed, against PyTorch")
    options = parser.parse_args()
    if options.device != "cpu":
        if not re.fullmatch(r"cuda(:\d+)?", options.device):
            parser.error(f"--device must be cpu, cuda or such as cuda:1, not {options.device}")
        if options.chart:
            parser.error("--chart is for the CPU only")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {options.chart.parent}")
    if options.chart and not {"steps", "breadth", "loops", "operators"} & set(options.sections):
        parser.error("--chart needs the section steps, breadth, loops or operators")
    options.programs = [name for name in options.workloads if name in PROGRAMS]
    options.workloads = [name for name in options.workloads if name in WORKLOADS]
    return options


def machine() -> str:
    parts = [f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"]
    for package in "numpy", "llvmlite", "torch", "jax":
        with suppress(PackageNotFoundError):
            parts.append(f"{package} {version(package)}")
    return ", ".join(parts) + "."


def main() -> None:
    options, report = parse_options(), Report()
    for setting in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # so that each contender's BLAS fits itself to the machine
        os.environ.pop(setting, None)
    for folder in find_spec("minigrad").submodule_search_locations:
        compileall.compile_dir(folder, quiet=1)  # pip did this for the peers, but does not for an editable install

    print(machine(), end="\n\n")
    sections = list(map(SECTIONS.get, options.sections))
    if options.device != "cpu":
        if reason := gpu.obstacle(options.device):
            print(f"Skipped: {reason}")
            return
        sections = [(f"A training step on {options.device}", gpu.section)]
    for title, section in sections:
        print(f"## {title}", end="\n\n", flush=True)
        try:
            for block in section(report, options):
                print(block, end="\n\n", flush=True)
        except ResultsDiffer as error:
            sys.exit(str(error))
    print(report.summary())
    if options.chart:
        options.chart.write_text(chart(report.speed_ups))
    sys.exit(any(report.failures.values()))


if __name__ == "__main__":
    main()
