# Hands a Call to the back end of its device. It needs nothing from the includer.

from fastnorm._arrays.views cimport HOST, View
from fastnorm._call cimport Call

ctypedef bint (*OnCpu)(const Call* call) noexcept nogil
ctypedef int (*OnGpu)(const Call* call, View x) except -1


cdef int dispatch(const Call* call, View x, OnCpu on_cpu, OnGpu on_gpu) except -1:
    cdef bint done
    if x.device != HOST:
        return on_gpu(call, x)
    with nogil:
        done = on_cpu(call)
    return require_memory(done)


cdef inline int require_memory(bint done) except -1:
    if not done:
        raise MemoryError("fastnorm could not allocate its working memory")
    return 0
