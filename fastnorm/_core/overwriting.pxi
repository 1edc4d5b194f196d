# Lets backward refuse the array that forward overwrote. It needs nothing from the includer.

from libc.string cimport memcpy

from fastnorm._arrays.views cimport HOST, View

import weakref

from fastnorm._arrays.views import share_elements

cdef enum:
    SAMPLED_VALUES = 64


cdef bint overwrites(View y, View x) except -1:
    return y.start < x.stop and x.start < y.stop and (
        y.pointer == x.pointer or share_elements(x, y)
    )


cdef bytes sample_of(View x):
    """Values spread over x. None on a GPU, where to read them would be to wait for it."""
    cdef char values[SAMPLED_VALUES * 8]
    cdef Py_ssize_t item = x.element.size, size = 1, index, offset
    cdef int i, axis
    if x.device != HOST:
        return None
    for axis in range(x.rank):
        size *= x.sizes[axis]
    for i in range(SAMPLED_VALUES):
        index, offset = i * (size // SAMPLED_VALUES | 1) % size, 0
        for axis in reversed(range(x.rank)):
            index, offset = index // x.sizes[axis], offset + index % x.sizes[axis] * x.steps[axis]
        memcpy(values + i * item, <char*>x.pointer + offset, item)
    return values[:SAMPLED_VALUES * item]


class Overwriting(tuple):
    """The origin of Stats whose forward call wrote over x. Its pickle is the plain origin."""

    def __reduce__(self):
        return tuple, (tuple(self),)

    def note(self, View x, before):
        """After that call."""
        base = getattr(x.obj, "base", getattr(x.obj, "_base", None))
        self.pointer = x.pointer
        self.owner = None if x.device == HOST else weakref.ref(x.obj if base is None else base)
        self.before = None if before == sample_of(x) else before  # Equal samples prove nothing.

    def refuse(self, View x):
        """The memory may hold x's values again, or have passed to another array."""
        if x.pointer != self.pointer:
            return
        if sample_of(x) != self.before if self.owner is None else self.owner() is not None:
            raise ValueError(
                "x was overwritten by the forward call that made stats, as its `out`, so the "
                "gradient would be wrong: pass a copy of x from before that call"
            )
