"""Several processes on MPI, launched on this machine; and the same code as one process."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
from minigrad import distributed
from minigrad.distributed import job, launcher

TESTS = Path(__file__).parent
EXAMPLE = TESTS.parents[1] / "examples" / "data_parallel.py"
# For another MPI, set MPIEXEC to its launcher with any options, and MPI4PY_LIBMPI to its library.
MPIEXEC = shlex.split(os.environ.get("MPIEXEC", "")) or [
    shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
]


def launch(*arguments, ranks=2):
    if not (MPIEXEC[0] and find_spec("mpi4py")):
        pytest.skip("needs mpi4py and mpiexec")
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [TESTS.parents[1], TESTS.parent]))  # for the stand-in
    environment["MPIEXEC_TIMEOUT"] = "150"  # the launcher ends its ranks, which killing it might not
    command = [*MPIEXEC, "-n", str(ranks), sys.executable, "-W", "error", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, env=environment)
    assert "TIMED OUT" not in done.stdout + done.stderr
    return done


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.large)])
def test_collectives_training_and_loaders(ranks):
    done = launch(TESTS / "on_ranks.py", ranks=ranks)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [f"rank {rank} passed" for rank in range(ranks)]


def test_the_example_trains_as_one_process_does(tmp_path, monkeypatch):
    options = ["--epochs", "2", "--samples", "65", "--batch-size", "16", "--checkpoint"]
    done = launch(EXAMPLE, *options, tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved") == 1 and "rank 0 of 2" in done.stdout
    monkeypatch.setattr(sys, "argv", ["", "--eager", *options, str(tmp_path / "one")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    two = mg.load(tmp_path / "two")
    for name, expected in mg.load(tmp_path / "one").items():
        np.testing.assert_allclose(two[name].numpy(), expected.numpy(), atol=1e-4)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0 if d.rank() else time.sleep(999)", "ZeroDivisionError"),
        ("sys.exit(1) if d.rank() else d.all_reduce(1)", "rank 1 has ended"),
        ("1 / 0 if is_second else d.all_reduce(1)", "ZeroDivisionError"),
        ("if is_second: raise SystemExit('no data here')\nd.all_reduce(1)", "no data here"),
        ("os.kill(os.getpid(), 9) if d.rank() else d.all_reduce(1)", "signal 9"),
    ],
    ids=["error", "exit", "error before joining", "exit before joining", "killed"],
)
def test_a_rank_that_fails_ends_the_job(code, message):
    is_second = "is_second = '1' in map(os.getenv, ['PMI_RANK', 'PMIX_RANK'])"
    done = launch("-c", f"import os, sys, time, minigrad as mg; d = mg.distributed; {is_second}\n{code}")
    assert done.returncode != 0 and message in (done.stdout + done.stderr if "signal" in message else done.stderr)


@pytest.mark.large
def test_a_parameter_of_over_2_gib_trains_as_in_one_process():
    script = """if True:
        import minigrad as mg
        from minigrad.distributed import average_gradients, broadcast_parameters, rank

        model = mg.nn.ParameterList([mg.nn.Parameter(mg.full(2**29 + 3, 1.0 + rank()))])
        broadcast_parameters(model)
        (model[0][[0, -1]].sum() * (1 + rank())).backward()
        average_gradients(model.parameters())
        mg.optim.SGD(model.parameters(), 0.5).step()
        assert model[0][[0, -1]].tolist() == [0.25, 0.25] and (model[0][1:-1] == 1).all()
    """
    done = launch("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 12),
        ({"SLURM_NODEID": "2"}, 6),
        ({"SLURM_NODEID": "3"}, 24),
        ({"SLURM_CPUS_PER_TASK": "5"}, 5),
        ({"SLURM_CPUS_PER_TASK": "24", "MPI_LOCALNRANKS": "8"}, 3),
    ],
)
def test_slurms_tasks_divide_the_cpus_of_their_node(environment, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(24), raising=False)
    for name, value in {"SLURM_STEP_TASKS_PER_NODE": "2,4(x2),1", "SLURM_NODEID": "0", **environment}.items():
        monkeypatch.setenv(name, value)
    assert launcher.own_cpus() == expected


def test_ranks_that_never_join_and_their_children_end_as_usual():
    child = "subprocess.run([sys.executable, '-c', 'import minigrad; exit(3)'], close_fds=False)"
    done = launch("-c", f"import subprocess, sys, minigrad; sys.exit({child}.returncode - 3)")
    assert done.returncode == 0, done.stdout


@pytest.fixture
def without_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    job.current.cache_clear()
    yield
    job.current.cache_clear()


def test_one_process_needs_no_mpi(without_mpi):
    model = mg.nn.Linear(2, 1)
    distributed.broadcast_parameters(model)
    [x] = mg.data.DataLoader(mg.ones((3, 2)), 4, shuffle=True, shard=True)
    (total := distributed.all_reduce(model(x).sum())).backward()
    distributed.average_gradients(model.parameters())
    assert (distributed.rank(), distributed.world_size()) == (0, 1)
    assert total.item() == model(x).sum().item() and model.weight.grad.tolist() == [[3, 3]]
    distributed.all_reduce(x)[0] = 5
    assert x.max().item() == 1


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMIX_RANK"])
def test_a_launcher_without_mpi4py_is_an_error(without_mpi, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(ImportError, match="pip install mpi4py"):
        distributed.rank()


def test_the_launcher_of_another_mpi_is_an_error(without_mpi, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1)))
    with pytest.raises(RuntimeError, match="started 2 processes, but MPI sees 1"):
        distributed.world_size()


def test_wrong_arguments():
    model = mg.nn.Linear(1, 1)
    for wrong in model, iter(()), model.named_parameters():
        with pytest.raises(TypeError, match=r"model.parameters\(\)"):
            distributed.average_gradients(wrong)
    with pytest.raises(ValueError, match=r"one number, not of shape \(2,\)"):
        distributed.average_gradients(model.parameters(), weight=mg.ones(2))
    with pytest.raises(TypeError, match="takes a module"):
        distributed.broadcast_parameters(model.parameters())
    with pytest.raises(TypeError, match="cannot add up"):
        distributed.all_reduce(mg.ones(2).astype(mg.intb2))
