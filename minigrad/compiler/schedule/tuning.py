"""What the scheduler needs to know about a target. Each back end supplies its own numbers."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """Cache sizes, limits and thresholds. They decide the order of sums, so none may depend on the thread count."""

    # Memory
    alignment: int  # of buffers, in bytes
    workspace_bytes: int  # that each thread has for a loop's temporaries
    cached_bytes: int  # of a tile that still stays in the cache between two kernels
    uncached_size: int  # elements, from which on a result has left the cache when the next kernel reads it
    row_padding: int  # elements after each row of a packed matrix, against cache conflicts
    local_bytes: int  # of a loop's temporary, up to which it may lie in registers
    # Fusion
    max_operands: int  # of a kernel
    max_addresses: int  # that a kernel or a chain can be passed; a chain takes one for each buffer
    max_loop_operands: int  # the same for a loop
    max_cached_epilogue: int  # ops fused into a matmul whose result stays in the cache anyway
    # Splitting a reduction among threads
    max_splits: int
    split_size: int  # elements read by each partial sum, at least
    sum_split_terms: int  # in each partial sum
    matmul_split_terms: int  # in each partial product (split-K)
    # Tiling the batch into groups of examples
    min_groups: int  # to balance the load among threads
    min_group_size: int  # elements in a group of a chain's first kernel
    min_group_rows: int  # of a group's matmul, since each group packs the right operand anew
    max_group_examples: int  # that a thread takes through a loop over time together
    # Linear algebra
    max_tiny_matmul: int  # multiplications for one matrix, up to which tiles would be mostly padding
    max_matrix_side: int  # up to which a solver or factorization gives each matrix a SIMD lane
    panel_widths: tuple[int, int]  # of the blocked ones, on any CPU: the least, and a multiple of all
    max_lapack_side: int  # of a square matrix that is left to one thread; beyond, those of BLAS are worth waking
    max_work_slots: int  # problems that can be under way at once, each with work space of its own
    # Top-k, which gives each row a SIMD lane. Outside these limits, sorting some candidates is faster.
    max_top_k: int
    max_top_k_row: int
    max_sorted: int  # elements in a row
