"""Importing this loads the OpenMP runtime, since threadpoolctl limits only those already loaded.

threads.pyx is bound later, on first use, and so to PyTorch's runtime if that has come meanwhile.
"""

cdef extern from "openmp.h" nogil:
    int omp_get_level()

cdef int level = omp_get_level()  # A linker may drop a library that nothing calls.
