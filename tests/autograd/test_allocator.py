"""A training loop reuses the memory of its last tape, rather than take it from the system anew."""

import os
import platform
import subprocess
import sys

import pytest

STEPS = """
import resource
import minigrad as mg

weight = mg.ones((256, 512), requires_grad=True)
for _ in range(6):
    before, y = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, weight
    for _ in range(10):
        y = (y * 0.5).tanh()
    y.sum().backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other habits")
def test_a_step_faults_in_few_pages():
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    faults = subprocess.run([sys.executable, "-c", STEPS], env=plain, capture_output=True, check=True).stdout
    assert int(faults) < 500  # the tape alone has over 1,000
