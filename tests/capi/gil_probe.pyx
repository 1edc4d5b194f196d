"""Calls the C API while this thread holds the GIL. A call that wanted the GIL would hang."""

from fastnorm cimport capi


cdef extern from "<pthread.h>":
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)


cdef Py_ssize_t[5] shape = [4, 8, 16, 16, 16]
cdef float[4 * 8 * 16 * 16 * 16] x
cdef double[4 * 2] mean, rstd


cdef void* normalize(void* status) noexcept nogil:
    cdef int float32 = capi.FLOAT32
    (<int*>status)[0] = (
        capi.group_norm(x, float32, 5, shape, 1, 2, NULL, NULL, 0, 1e-5, x, mean, rstd, NULL)
        or capi.group_norm_backward(
            x, x, float32, 5, shape, 1, 2, NULL, NULL, 0, mean, rstd, x, NULL, NULL, NULL
        )
        or capi.rms_norm(x, float32, 5, shape, 0b10101, NULL, 0, 1e-5, x, NULL, NULL)
    )
    return NULL


def on_this_thread():
    cdef int status = -1
    normalize(&status)
    return status


def on_another_thread():
    cdef int status = -1
    cdef pthread_t thread
    if pthread_create(&thread, NULL, normalize, &status) == 0:
        pthread_join(thread, NULL)
    return status
