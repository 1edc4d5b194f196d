"""The back end for arrays on a GPU: a call becomes a plan, and the plan's launches are queued.

Nothing here waits for the device or copies from it, so a call can be captured in a graph.
"""

from fastnorm._arrays.views cimport View, allocate
from fastnorm._call cimport FLOAT32
from fastnorm._cpu.thresholds cimport LONG_WINDOW
from fastnorm._series cimport RESULTS, VALUES, WEIGHTS, WINDOWS

from fastnorm._arrays.ndarrays import import_cupy
from fastnorm._gpu import compiler

include "tour.pxi"
include "launches.pxi"
include "plan.pxi"

functions = {}  # the loaded kernels, by the bytes of their variants
cdef object runtime = None, driver = None  # CuPy's bindings, once there has been a launch


cdef int forward(const Call* call, View x) except -1:
    cdef GpuPlan plan
    plan_forward(&plan, call)
    return run(&plan, call[0], x)


cdef int backward(const Call* call, View x) except -1:
    cdef GpuPlan plan
    plan_backward(&plan, call)
    return run(&plan, call[0], x)


cdef int requantize(const Call* call, const Calibration* calibration, View x) except -1:
    """One launch works out the scales and shifts, which are the next one's weight and bias."""
    cdef Index size = 2 * calibration.channels, step = 1
    cdef uintptr_t address
    cdef Call scaled = call[0]
    cdef Launch launch
    cdef GpuPlan plan
    if x.start == x.stop:
        return 0
    factors = allocate(x, 1, &size, &step, FLOAT32, &address)
    cdef Calibrating calibrating = Calibrating(calibration[0], <float*>address)
    describe_flat(&launch, CALIBRATE, calibration.channels, 1)
    queue(&launch, 1, &calibrating, x)
    scaled.weight = Buffer(calibrating.factors, FLOAT32)
    scaled.bias = Buffer(calibrating.factors + calibration.channels, FLOAT32)
    plan_requantize(&plan, &scaled)
    run(&plan, scaled, x)
    del factors
    return 0


cdef int run(GpuPlan* plan, Call call, View x) except -1:
    cdef Index size = plan.partials + 2 * plan.statistics * plan.passes_statistics, step = 1
    cdef uintptr_t address = 0
    cdef int i
    # The library's pool hands this memory out again only to later work on this stream.
    scratch = allocate(x, 1, &size, &step, FLOAT64, &address) if size else None
    cdef double* statistics = <double*>address + plan.partials
    if plan.passes_statistics and call.y.data:  # even those that the caller does not want
        call.mean = call.mean or statistics
        call.rstd = call.rstd or statistics + plan.statistics
    for i in range(plan.count):
        plan.launches[i].tour.partials = <double*>address
        plan.launches[i].tour.projections = statistics
    queue(plan.launches, plan.count, &call, x)
    del scratch
    return 0


cdef int queue(Launch* launches, int count, void* call, View x) except -1:
    global runtime, driver
    if driver is None:
        cuda = import_cupy().cuda
        runtime, driver = cuda.runtime, cuda.driver
    if runtime.getDevice() == x.device:
        return queue_here(launches, count, call, x)
    with x.library.activate(x.device):
        return queue_here(launches, count, call, x)


cdef int queue_here(Launch* launches, int count, void* call, View x) except -1:
    """A `RawKernel` would take longer to pack its arguments than all the rest of a call."""
    cdef void* arguments[2]
    cdef Launch* launch
    cdef int i
    if not driver.ctxGetCurrent():  # The thread is new to CUDA.
        runtime.setDevice(x.device)
    # All are compiled first, so that a failure leaves nothing half written.
    handles = [function_for(launches[i].variant, x.device).ptr for i in range(count)]
    stream = x.library.stream(x.device)
    for i in range(count):
        launch = &launches[i]
        arguments[0], arguments[1] = call, &launch.tour
        driver.launchKernel(
            handles[i], launch.blocks, 1, 1, launch.block_x, launch.block_y, 1,
            launch.shared_bytes, stream, <uintptr_t>arguments, 0,
        )
    return 0


cdef function_for(Variant variant, int device):
    variant.device = device
    key = (<char*>&variant)[:sizeof(Variant)]
    function = functions.get(key)
    if function is None:
        name = f"{KERNEL_NAMES[variant.kernel]}<{'double' if variant.in_double else 'float'}>"
        constants = <object>variant.features | <object>variant.shape
        # Of two threads' copies only one is kept, since dropping a kernel unloads it.
        function = functions.setdefault(key, compiler.load(name, constants))
    return function


# These two are those of kernels/rescale.cuh.
cdef struct Calibrating:
    Calibration given
    float* factors


cdef struct RescaleCall:
    char* arrays[4]
    Index count, inverse
    DeviceDimension loop[40]  # Each has two or more turns, so no device holds an array with more.


cdef void describe_flat(Launch* launch, Kernel kernel, Index count, Index packs) noexcept:
    """A launch in which each thread takes `packs` of `count` single values."""
    cdef Tour tour = empty_tour()
    tour.threads = tour.members = 256
    tour.packs, tour.tailored = packs, True
    describe_tour(launch, &tour)
    launch.blocks = ceil_div(count, tour.threads * packs)
    launch.variant = Variant(kernel, kernel != CALIBRATE, 0, NO_FEATURES, launch.variant.shape)


cdef int rescale(const StridedCall* strided, View x) except -1:
    cdef RescaleCall call
    cdef Launch launch
    cdef int d
    memcpy(call.arrays, strided.data, sizeof(call.arrays))
    call.count, call.inverse = 1, strided.inverse
    for d in range(strided.rank):
        call.loop[d].size = divisor(strided.loops[d].size)
        memcpy(call.loop[d].stride, strided.loops[d].step, sizeof(call.loop[d].stride))
        call.count *= strided.loops[d].size
    describe_flat(&launch, RESCALE, call.count, 4)
    launch.variant.features.x, launch.variant.features.y = strided.x_type, strided.y_type
    launch.variant.shape.cell_rank = strided.rank
    return queue(&launch, 1, &call, x)


# That of kernels/series.cuh.
cdef struct DeviceSeriesCall:
    double* tails
    Index kept_tails, threads
    SeriesCall given


cdef enum:
    MOST_TAILS = 1 << 22  # of all threads together: 100 MB


cdef int run_series(const SeriesCall* given, View x) except -1:
    cdef DeviceSeriesCall call = DeviceSeriesCall(NULL, 0, given.items, given[0])
    cdef Index size, step = 1
    cdef uintptr_t address
    cdef Launch launch
    tails = None
    if given.does == WINDOWS:
        call.kept_tails = min(given.window.before + given.window.after + 1, LONG_WINDOW)
        call.threads = min(given.items, MOST_TAILS // call.kept_tails)
        size = 3 * call.kept_tails * call.threads
        tails = allocate(x, 1, &size, &step, FLOAT64, &address)
        call.tails = <double*>address
    describe_flat(&launch, SCORE_GROUPS if tails is None else SCORE_WINDOWS, call.threads, 1)
    launch.variant.features.x = given.types[<int>VALUES]
    launch.variant.features.y = given.types[<int>RESULTS]
    launch.variant.features.weight = given.types[<int>WEIGHTS]
    queue(&launch, 1, &call, x)
    del tails
    return 0


def tune(**thresholds):
    """Change some fields of the Tuning, and return them all as they were."""
    global tuning
    cdef dict previous = tuning
    tuning = previous | thresholds
    return previous
