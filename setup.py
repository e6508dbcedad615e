"""The dependencies. The rest is in pyproject.toml, whose markers cannot tell Alpine from other Linuxes."""

import platform
import sys

from setuptools import setup

# Where a package has no wheel, minigrad does without: `jit` is then not native, or there is no bfloat16.
HAS_LLVMLITE = (
    "(sys_platform == 'linux' and (platform_machine == 'x86_64' or platform_machine == 'aarch64'))"
    " or (sys_platform == 'darwin' and platform_machine == 'arm64')"
    " or (sys_platform == 'win32' and platform_machine == 'AMD64')"
    " or (sys_platform == 'win32' and platform_machine == 'ARM64' and python_version in '3.12 3.13 3.14')"
)
HAD_LLVMLITE = "sys_platform == 'darwin' and platform_machine == 'x86_64' and python_version < '3.14'"
NOT_FOR_MUSL = [
    "ml_dtypes>=0.5",
    f"llvmlite>=0.45; platform_python_implementation == 'CPython' and ({HAS_LLVMLITE})",
    f"llvmlite>=0.45,<0.46; platform_python_implementation == 'CPython' and {HAD_LLVMLITE}",
]

is_musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
setup(install_requires=["numpy>=2.1,<3", *([] if is_musl else NOT_FOR_MUSL)])
