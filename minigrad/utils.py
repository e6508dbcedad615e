"""`mg.data`, under the path that it has in PyTorch: `minigrad.utils.data`."""

import sys

from . import data as data

sys.modules[f"{__name__}.data"] = data  # so that it can be imported from, as `os.path` can
