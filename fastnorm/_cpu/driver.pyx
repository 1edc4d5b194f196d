"""The CPU engine's entry points. Importing this module picks the instruction set."""

from importlib import import_module

from fastnorm._cpu import isa

from cpython.pycapsule cimport PyCapsule_GetPointer

from fastnorm._cpu.job cimport Kernels
from fastnorm._cpu.requantizing cimport RequantizingKernels
from fastnorm._cpu.threads cimport Body

cdef const Kernels* single_kernels
cdef const Kernels* double_kernels
cdef const RequantizingKernels* requantizing_kernels
cdef Body rescale_kernel, series_kernel
cdef str isa_in_use

include "tiling.pxi"
include "memory.pxi"
include "work.pxi"
include "extremes.pxi"
include "planning.pxi"
include "forward.pxi"
include "backward.pxi"
include "rescaling.pxi"
include "requantizing.pxi"
include "series.pxi"


cdef void* load_kernels(str name) except NULL:
    module = import_module(f"fastnorm._cpu.kernels.{name}")
    return PyCapsule_GetPointer(module.table, NULL)


def use_isa(str name):
    """Switch to an instruction set that was built and that this CPU has."""
    global single_kernels, double_kernels, requantizing_kernels
    global rescale_kernel, series_kernel, isa_in_use
    single_kernels = <const Kernels*>load_kernels(f"{name}_single")
    double_kernels = <const Kernels*>load_kernels(f"{name}_double")
    requantizing_kernels = <const RequantizingKernels*>load_kernels(f"{name}_requantize")
    rescale_kernel = <Body>load_kernels(f"{name}_rescale")
    series_kernel = <Body>load_kernels(f"{name}_series")
    isa_in_use = name


def current_isa():
    return isa_in_use


use_isa(isa.chosen())
