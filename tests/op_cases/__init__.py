"""Every op, with a reference and inputs. To add an op, add a line; `test_op_table.py` does the rest."""

from . import arrangement, core, linear_algebra, mathematics

CASES = [*core.CASES, *mathematics.CASES, *arrangement.CASES, *linear_algebra.CASES]
