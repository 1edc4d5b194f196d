from fastnorm._call cimport Call
from fastnorm._geometry cimport Geometry

ctypedef bint (*Entry)(const Call* call) noexcept nogil

# Fills `target` from a Forward, Backward or Requantize, and returns the driver's entry for it.
cdef Entry translate(Geometry geometry, object call, Call* target) except NULL
cdef int execute(Entry entry, const Call* call) except -1
