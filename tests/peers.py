"""The frameworks that tests compare with. They are large, so without one a test is skipped when it comes to use it."""

from importlib import import_module
from importlib.util import find_spec

import pytest

PARTS = {"torch": ["utils.checkpoint", "utils.flop_counter"], "jax": []}  # which their packages do not import


class Missing:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest looks at all that a module holds
            raise AttributeError(attribute)
        pytest.skip(f"needs {self._name}", allow_module_level=True)


def __getattr__(name):
    if name not in PARTS:
        raise AttributeError(name)
    if not find_spec(name):
        return Missing(name)
    for part in PARTS[name]:
        import_module(f"{name}.{part}")
    return import_module(name)
