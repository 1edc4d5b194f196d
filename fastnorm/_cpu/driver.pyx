"""The CPU engine's entry points. Importing this module picks the instruction set."""

from importlib import import_module

from fastnorm._cpu import isa

from cpython.pycapsule cimport PyCapsule_GetPointer

from fastnorm._cpu.job cimport Kernels

cdef const Kernels* single_kernels
cdef const Kernels* double_kernels
cdef str isa_in_use

include "tiling.pxi"
include "memory.pxi"
include "work.pxi"
include "extremes.pxi"
include "planning.pxi"
include "forward.pxi"
include "backward.pxi"


cdef const Kernels* load_kernels(str name) except NULL:
    module = import_module(f"fastnorm._cpu.kernels.{name}")
    return <const Kernels*>PyCapsule_GetPointer(module.table, NULL)


def use_isa(str name):
    """Switch to an instruction set that was built and that this CPU has."""
    global single_kernels, double_kernels, isa_in_use
    single_kernels = load_kernels(f"{name}_single")
    double_kernels = load_kernels(f"{name}_double")
    isa_in_use = name


def current_isa():
    return isa_in_use


use_isa(isa.chosen())
