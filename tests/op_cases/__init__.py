"""Every op, with a reference and inputs. To add an op, add a line; `test_op_table.py` does the rest."""

from . import (
    activations,
    arrangement,
    attention,
    control,
    core,
    fourier,
    linear_algebra,
    losses,
    mathematics,
    normalization,
    recurrent,
    windows,
)

FAMILIES = (
    core,
    mathematics,
    arrangement,
    linear_algebra,
    fourier,
    activations,
    attention,
    losses,
    normalization,
    recurrent,
    control,
    windows,
)
CASES = [case for family in FAMILIES for case in family.CASES]
