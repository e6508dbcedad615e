"""How many threads compiled code uses."""

import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...distributed.launcher import own_cpus, ranks_on_host


def _quotas(membership: Path, root: Path) -> Iterator[int]:
    """The CPU quota, in cores, of each Linux cgroup around this process."""
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # versions 1 and 2
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents) if not controllers or "cpu" in controllers.split(",") else ():
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    words = " ".join((root / controllers / folder / name).read_text() for name in names).split()
                    quota, period = map(int, words)
                    if quota > 0:
                        yield math.ceil(quota / period)


def _default() -> int:
    cpus = own_cpus()
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    quotas = [max(each // ranks_on_host(), 1) for each in _quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    return min(cpus, *quotas, int(asked) if asked.isdecimal() and int(asked) else cpus)


setting = {"threads": _default()}  # in a dict, which compiled calls guard as they do any other


def get_num_threads() -> int:
    """How many threads `jit` shares large kernels among.

    At first, as many as the CPUs that the process may use, or `OMP_NUM_THREADS` if that is fewer.
    MPI ranks on one host divide the CPUs.
    """
    return setting["threads"]


def set_num_threads(count: int, /) -> None:
    """Have `jit` use this many threads from the next call on. Results stay the same, bit for bit.

    NumPy's matrix products, which eager mode uses, keep their own threads.
    """
    if operator.index(count) < 1:
        raise ValueError(f"set_num_threads needs at least 1 thread, not {count}")
    setting["threads"] = operator.index(count)
