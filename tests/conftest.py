import sys
import tracemalloc

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.fixture
def allocated():
    """A function that runs `work()` and gives the bytes it allocated in all, freed or not. Steadier than a clock."""

    def measure(work):
        total = held = 0

        def count(*event):
            nonlocal total, held
            now, peak = tracemalloc.get_traced_memory()
            if peak - held > 4096:  # arrays, not Python's small objects
                total += peak - held
            held = now
            tracemalloc.reset_peak()

        tracemalloc.start()
        sys.setprofile(count)
        try:
            work()
        finally:
            sys.setprofile(None)
            tracemalloc.stop()
        return total

    return measure
