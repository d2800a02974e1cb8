"""A pytest plugin: the kernels are loaded from the folder that EMULATED_BUILDS names."""

import os

from pallasite import cpu_kernels

cpu_kernels.__path__ = [os.environ["EMULATED_BUILDS"], *cpu_kernels.__path__]
