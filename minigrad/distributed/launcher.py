"""What an MPI launcher says about this process."""

import os
import re
import stat
from contextlib import suppress

_LOCAL_SIZES = "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"  # of `mpiexec`, which may itself run under Slurm


def _announced(*names: str) -> int | None:
    """A count that the launcher has put in the environment, under one of these names."""
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), None)


def launched() -> int | None:
    """How many processes there are by the launcher's account; `None` if it does not say."""
    size = _announced("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
    return size or (None if "PMIX_RANK" in os.environ else 1)


def ranks_on_host() -> int:
    return _announced(*_LOCAL_SIZES) or _slurm_tasks_on_host() or 1


def _slurm_tasks_on_host() -> int | None:
    """Slurm lists the counts of all nodes, and "2(x3),1" stands for 2, 2, 2, 1."""
    node = _announced("SLURM_NODEID") or 0
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (node := node - int(repeats or 1)) < 0:
            return int(count)
    return None


def own_cpus() -> int:
    """How many CPUs this process may use, less those that are due to other ranks."""
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = shared = len(os.sched_getaffinity(0))
        with suppress(OSError):  # the launcher's, which may have bound each rank to a part of them
            shared = max(own, len(os.sched_getaffinity(os.getppid())))
    if _slurm_tasks_on_host() and not _announced(*_LOCAL_SIZES) and (granted := _announced("SLURM_CPUS_PER_TASK")):
        return min(own, granted)
    return max(min(own, shared // ranks_on_host()), 1)


def is_mpichs_rank() -> bool:
    """Whether MPICH's launcher started this very process, and not one above it, whose environment it would have."""
    with suppress(OSError, KeyError, ValueError):
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode) and os.getpgrp() == os.getpid()
    return False
