# Lets backward refuse the array that forward overwrote. It needs nothing from the includer.

from cpython.object cimport PyObject_GenericSetAttr
from libc.string cimport memcpy

from fastnorm._arrays.views cimport HOST, View

import weakref

from fastnorm._arrays.views import share_elements

cdef enum:
    SAMPLED_VALUES = 32


cdef bint overwrites(View y, View x) except -1:
    return y.start < x.stop and x.start < y.stop and (
        y.pointer == x.pointer or share_elements(x, y)
    )


cdef bytes sample_of(View x):
    """Values along x's diagonal. None on a GPU, where to read them would be to wait for it."""
    cdef char values[SAMPLED_VALUES * 8]
    cdef Py_ssize_t item = x.element.size, offset
    cdef int i, axis
    if x.device != HOST:
        return None
    for i in range(SAMPLED_VALUES):
        offset = 0
        for axis in range(x.rank):
            offset += x.sizes[axis] * i // SAMPLED_VALUES * x.steps[axis]
        memcpy(values + i * item, <char*>x.pointer + offset, item)
    return values[:SAMPLED_VALUES * item]


class Overwriting(tuple):
    """The origin of Stats whose forward call wrote over x. Its pickle is the plain origin."""

    def __reduce__(self):
        return tuple, (tuple(self),)


cdef note_overwriting(stats, View x, bytes before):
    """After the kernels. `before` is the sample that x gave before them."""
    origin = Overwriting(stats._origin)
    if x.device == HOST:  # A sample that did not change could not tell x from y.
        origin.mark = x.pointer, None if before == sample_of(x) else before
    else:
        base = getattr(x.obj, "base", getattr(x.obj, "_base", None))
        origin.mark = x.pointer, weakref.ref(x.obj if base is None else base)
    PyObject_GenericSetAttr(stats, "_origin", origin)


cdef refuse_overwritten(origin, View x):
    """The memory may hold x's values again, or on a GPU have passed to another array."""
    pointer, witness = origin.mark
    if x.pointer != pointer:
        return
    if sample_of(x) != witness if x.device == HOST else witness() is not None:
        raise ValueError(
            "x was overwritten by the forward call that made stats, as its `out`, so the gradient "
            "would be wrong: pass a copy of x from before that call"
        )
