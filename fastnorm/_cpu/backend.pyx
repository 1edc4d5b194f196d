"""The CPU back end: turns the facade's calls into the driver's."""

from libc.string cimport memset

from fastnorm._cpu cimport driver
from fastnorm._call cimport Buffer, Call
from fastnorm._geometry cimport Geometry

from fastnorm._backend import Backward, Forward, Requantize

cdef Call sample


cdef Py_ssize_t offset(const void* field):
    return <const char*>field - <const char*>&sample


# Where each array's address goes in a Call. A Buffer begins with it.
cdef dict BUFFERS = dict(
    x=offset(&sample.x), weight=offset(&sample.weight), bias=offset(&sample.bias),
    y=offset(&sample.y), residual=offset(&sample.residual), total=offset(&sample.total),
    given_mean=offset(&sample.given_mean), given_var=offset(&sample.given_var),
    running_mean=offset(&sample.running_mean), running_var=offset(&sample.running_var),
    dy=offset(&sample.dy), dtotal=offset(&sample.dtotal), dx=offset(&sample.dx),
    dweight=offset(&sample.dweight), dbias=offset(&sample.dbias),
)
OFFSETS = BUFFERS | dict(
    mask=offset(&sample.mask), mean=offset(&sample.mean), var=offset(&sample.var),
    rstd=offset(&sample.rstd), count=offset(&sample.count),
    given_count=offset(&sample.given_count), given_dy=offset(&sample.given_dy),
    given_dy_xhat=offset(&sample.given_dy_xhat),
)


cdef Entry translate(Geometry geometry, object call, Call* target) except NULL:
    cdef char* field
    memset(target, 0, sizeof(Call))
    target.loops = geometry.loops
    for name, place in OFFSETS.items():
        array = getattr(call, name, None)
        if array is not None:
            field = <char*>target + <Py_ssize_t>place
            # An empty tensor's address is 0, which would read as absent.
            (<void**>field)[0] = <void*><size_t>array.pointer if array.pointer else &sample
            if name in BUFFERS:
                (<Buffer*>field).dtype = array.dtype
    if isinstance(call, Requantize):
        return driver.requantize
    target.centred = call.centred
    target.scaling = call.scaling
    target.eps = call.eps
    target.activation = call.activation
    target.negative_slope = call.negative_slope
    if isinstance(call, Backward):
        target.frozen = call.frozen
        return driver.backward
    target.momentum = call.momentum
    target.unbiased = call.unbiased
    return driver.forward


cdef int execute(Entry entry, const Call* call) except -1:
    cdef bint done
    with nogil:
        done = entry(call)
    if not done:
        raise MemoryError("fastnorm could not allocate its working memory")
    return 0


cdef int run(Geometry geometry, object call) except -1:
    cdef Call translated
    return execute(translate(geometry, call, &translated), &translated)


def forward(Geometry geometry not None, call: Forward):
    run(geometry, call)


def backward(Geometry geometry not None, call: Backward):
    run(geometry, call)


def requantize(Geometry geometry not None, x, scale, shift, y):
    run(geometry, Requantize(x=x, weight=scale, bias=shift, y=y))
