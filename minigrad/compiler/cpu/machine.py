"""The CPU that code is generated for, and turning IR into functions that Python can call."""

import ctypes
import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from ...core.version import VERSION
from ..schedule.tuning import Tuning
from . import cache as disk

llvm.check_jit_execution()  # an `OSError` where executable memory is forbidden, and calling the code would crash

TUNING = Tuning(
    alignment=64,
    workspace_bytes=1 << 22,
    cached_bytes=1 << 17,
    uncached_size=1 << 14,
    row_padding=16,
    local_bytes=256,
    max_operands=48,
    max_addresses=256,
    max_loop_operands=4096,
    max_cached_epilogue=4,
    max_splits=128,
    split_size=1 << 12,
    sum_split_terms=64,
    matmul_split_terms=256,
    min_groups=12,
    min_group_size=128,
    min_group_rows=48,
    max_group_examples=24,
    max_tiny_matmul=256,
    max_matrix_side=32,
    panel_widths=(8, 48),
    max_lapack_side=512,
    max_work_slots=32,
    max_top_k=16,
    max_top_k_row=256,
    max_sorted=1 << 29,
)


class Target(NamedTuple):
    """A CPU, as LLVM names it, with its SIMD width and its tuning constants."""

    triple: str
    cpu: str
    features: str

    @property
    def tuning(self) -> Tuning:
        """The scheduler's constants. All CPUs share them, and the thread pool's memory is laid out for them."""
        return TUNING

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.has("avx512f") or self.is_arm else 16


@cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def _object_code(text: str, triple: str, machine: Any) -> bytes:
    try:
        return _compile(text, triple, machine)
    except RuntimeError:
        # LLVM 22's SROA breaks the IR if an array's parts are stored out of order. It skips an `alloca` with a count.
        return _compile(re.sub(r"alloca \[(\d+) x (\w+)\]", r"alloca \2, i32 \1", text), triple, machine)


def _compile(text: str, triple: str, machine: Any) -> bytes:
    # In a context of its own, or its types and constants would never be freed.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        # The kernels come vectorized, so the one pass worth its time is SROA, which puts variables in registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        module.verify()  # or code generation would abort the process
        return bytes(machine.emit_object(module))


class Library:
    """Compiled code, which lives as long as this object."""

    def __init__(self, text: str, target: Target) -> None:
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, jit=True
        )
        key = f"{VERSION} {llvmlite.__version__} {llvm.llvm_version_info} {target}\n{text}"
        self._code = disk.fetch(key, lambda: _object_code(text, target.triple, machine))  # LLVM does not copy it
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def function(self, name: str, *parameters: Any) -> Any:
        """A compiled function as a Python callable, which releases the GIL while it runs."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)(self.address(name))


# The code holds no address, so tracing again after a change that leaves the graph alone costs no compilation.
compiled = lru_cache(maxsize=32)(Library)
