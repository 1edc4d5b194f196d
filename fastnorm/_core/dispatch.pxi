# Hands a Call to the back end of its device. It needs nothing from the includer.

from libc.stdint cimport uintptr_t

from fastnorm._arrays.views cimport HOST, View, as_tuple
from fastnorm._call cimport LEVELS, Buffer, Call
from fastnorm._cpu cimport driver

from fastnorm._gpu import backend as gpu
from fastnorm._gpu.launcher import Call as GpuCall
from fastnorm._gpu.plan import ABSENT, Loops as GpuLoops

ctypedef bint (*Driver)(const Call* call) noexcept nogil


cdef int dispatch(const Call* call, View x, Driver on_cpu, str on_gpu) except -1:
    cdef bint done
    if x.device != HOST:
        with x.library.activate(x.device):
            getattr(gpu, on_gpu)(for_gpu(call, x))
        return 0
    with nogil:
        done = on_cpu(call)
    if not done:
        raise MemoryError("fastnorm could not allocate its working memory")
    return 0


cdef for_gpu(const Call* call, View x):
    addresses = dict(
        mask=<uintptr_t>call.mask, mean=<uintptr_t>call.mean, rstd=<uintptr_t>call.rstd,
        var=<uintptr_t>call.var, count=<uintptr_t>call.count,
        given_count=<uintptr_t>call.given_count, given_dy=<uintptr_t>call.given_dy,
        given_dy_xhat=<uintptr_t>call.given_dy_xhat,
    )
    buffers = dict(
        x=pair(call.x), y=pair(call.y), weight=pair(call.weight), bias=pair(call.bias),
        residual=pair(call.residual), total=pair(call.total), dy=pair(call.dy),
        dtotal=pair(call.dtotal), dx=pair(call.dx), dweight=pair(call.dweight),
        dbias=pair(call.dbias), given_mean=pair(call.given_mean), given_var=pair(call.given_var),
        running_mean=pair(call.running_mean), running_var=pair(call.running_var),
    )
    numbers = dict(
        centred=call.centred, scaling=<int>call.scaling, activation=<int>call.activation,
        eps=call.eps, negative_slope=call.negative_slope, momentum=call.momentum,
        unbiased=call.unbiased, ddof=call.ddof, skips_nan=call.skips_nan, frozen=call.frozen,
    )
    types = {}
    for name, (address, dtype) in buffers.items():
        addresses[name], types[name] = address, dtype
    loops = GpuLoops(
        as_tuple(LEVELS, call.loops.size), as_tuple(LEVELS, call.loops.weight_stride),
        as_tuple(LEVELS, call.loops.mask_stride), call.loops.weight_size,
    )
    return GpuCall(loops, addresses, types, numbers, x.library, x.device)


cdef tuple pair(Buffer array):
    return <uintptr_t>array.data, <int>array.dtype if array.data else ABSENT
