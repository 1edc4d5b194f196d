# Which kernels serve a call, in what order and over which tours.
# From the includer: tour.pxi and launches.pxi.

from libc.stdint cimport uintptr_t

from fastnorm._call cimport FLOAT32, FLOAT64, IDENTITY, LEVELS, Buffer, Call, item_size

# Which dimensions of a space are a tour's items: those along which these operands stand still.
cdef enum:
    REDUCED = 1 << STATISTIC
    UNWEIGHTED = 1 << WEIGHT
    ROWS = REDUCED | 1 << OPERANDS  # only the level that _call.pxd calls `row`


cdef struct GpuPlan:
    Launch launches[4]
    int count
    # Scratch is `partials` float64 values, then two for each statistic if they pass through it.
    Index partials, plane
    bint passes_statistics

    Features features
    Space levels
    Index statistics, extent, weights, groups, tail, run
    Index widest  # values in 16 bytes
    Index values  # that a thread holds
    bint in_double, is_empty, tailored, by_columns


cdef inline int type_of(Buffer array) noexcept:
    return <int>array.dtype if array.data else ABSENT


cdef void read_features(GpuPlan* plan, const Call* call) noexcept:
    cdef Buffer[7] full = [call.x, call.y, call.residual, call.total, call.dy, call.dtotal, call.dx]
    cdef Buffer array
    cdef uintptr_t addresses = 0
    cdef Index widest_item = 2  # Integers are unpacked, so they count as 2 bytes.
    for array in full:
        if array.data:
            addresses |= <uintptr_t>array.data
            widest_item = max(widest_item, item_size(array.dtype))
    plan.in_double, plan.widest = widest_item == 8, 16 // widest_item
    plan.values = tuning.values // (2 if plan.in_double else 1)
    plan.features = Features(
        x=type_of(call.x), y=type_of(call.y), residual=type_of(call.residual),
        total=type_of(call.total), dy=type_of(call.dy), dtotal=type_of(call.dtotal),
        dx=type_of(call.dx), weight=type_of(call.weight), bias=type_of(call.bias), partials=ABSENT,
        masked=call.mask != NULL, centred=call.centred != 0, scaling=call.scaling,
        activation=call.activation, frozen=call.frozen and not call.given_dy,
        skips_nan=call.skips_nan != 0, given=call.given_var.data != NULL or call.given_dy != NULL,
        running=call.running_mean.data != NULL, corrected=call.ddof != 0,
        aligned=addresses % 16 == 0,
        aligned_small=(
            <uintptr_t>call.weight.data | <uintptr_t>call.bias.data | <uintptr_t>call.mask
        ) % 16 == 0,
    )


cdef void begin(GpuPlan* plan, const Call* call, Index widest=0) noexcept:
    cdef const Index* size = &call.loops.size[0]
    cdef Index samples, rows, channels, step = 1
    cdef Dimension* d
    cdef int level
    memset(plan, 0, sizeof(GpuPlan))
    read_features(plan, call)
    samples, rows, plan.groups, channels, plan.run = size[0], size[1], size[2], size[3], size[4]
    plan.widest, plan.weights = widest or plan.widest, call.loops.weight_size
    plan.statistics, plan.tail = samples * plan.groups, channels * plan.run
    plan.extent = rows * plan.tail
    plan.is_empty = not (plan.statistics and plan.extent)
    plan.tailored = plan.extent == channels
    plan.by_columns = rows > 1 and plan.groups > 1 and plan.tail < tuning.run_packs * plan.widest

    cdef Index[5] statistic_stride = [plan.groups, 0, 1, 0, 0]
    for level in reversed(range(<int>LEVELS)):
        if size[level] != 1:
            d = &plan.levels.of[plan.levels.rank]
            append(
                &plan.levels, size[level], step, statistic_stride[level],
                call.loops.weight_stride[level],
            )
            d.stride[MASK] = call.loops.mask_stride[level]
            step *= d.size


cdef bint is_item(const GpuPlan* plan, const Dimension* d, int items) noexcept:
    if items == ROWS and d.stride[DATA] < plan.groups * plan.tail:
        return False
    return not (items & REDUCED and d.stride[STATISTIC] or items & UNWEIGHTED and d.stride[WEIGHT])


cdef Tour divided(const GpuPlan* plan, const Space* space, int items) noexcept:
    cdef Tour tour = empty_tour()
    cdef int d
    tour.tailored = plan.tailored
    for d in range(space.rank):
        join(&tour.items if is_item(plan, &space.of[d], items) else &tour.cells, &space.of[d])
    return tour


cdef bint held(const GpuPlan* plan, Tour* tour, Index values) noexcept:
    tour[0] = divided(plan, &plan.levels, REDUCED)
    return hold(tour, plan.widest, values)


cdef Tour streamed(const GpuPlan* plan, int items, Index values, Purpose purpose) noexcept:
    cdef Tour tour = divided(plan, &plan.levels, items)
    stream(&tour, plan.widest, values, purpose)
    return tour


cdef int streaming_items(const GpuPlan* plan) noexcept:
    """A cell is a statistic, or a column if the statistic's runs are short."""
    return ROWS if plan.by_columns else REDUCED


cdef void add(GpuPlan* plan, Kernel kernel, Tour tour, Features features) noexcept:
    cdef Launch* launch = &plan.launches[plan.count]
    plan.count += 1
    describe_tour(launch, &tour)
    launch.variant.kernel, launch.variant.in_double = kernel, plan.in_double
    launch.variant.features = features
    launch.tour.plane, launch.tour.extent = plan.plane, plan.extent


cdef void reserve(GpuPlan* plan, Index plane, Index doubles) noexcept:
    """Launches are in stream order, so each set of partial sums can replace the last."""
    plan.plane, plan.partials = plane, max(plan.partials, doubles)


cdef Space partials_of(GpuPlan* plan, const Tour* tour, int items, Index planes) noexcept:
    """Reserve a partial sum for each cell and chunk, and return that array's dimensions."""
    cdef Space partials
    cdef const Dimension* d
    cdef int level
    partials.rank = 0
    for level in range(plan.levels.rank):
        d = &plan.levels.of[level]
        if not is_item(plan, d, items):
            append(&partials, d.size, volume(&partials), d.stride[STATISTIC], d.stride[WEIGHT])
    append(&partials, chunks(tour), volume(&partials), 0, 0)
    reserve(plan, volume(&partials), volume(&partials) * planes)
    return partials


cdef Tour over_statistics(const GpuPlan* plan, const Space* partials) noexcept:
    """With no partial sums, there is nothing to add up."""
    cdef Tour tour = divided(plan, partials if partials else &plan.levels, REDUCED)
    if not partials:
        tour.items.rank = 0
        append(&tour.items, 0, 0, 0, 0)
    if plan.is_empty:
        tour.cells.rank = 0
        append(&tour.cells, plan.statistics, 0, 1, 0)
    merge(&tour, partials != NULL and plan.by_columns and plan.tail == 1 and plan.groups >= 8)
    return tour


cdef void plan_forward(GpuPlan* plan, const Call* call) noexcept:
    begin(plan, call)
    cdef Features features = plan.features, merging = NO_FEATURES, loading
    cdef int items = streaming_items(plan)
    cdef Tour tour
    merging.centred, merging.scaling = features.centred, features.scaling
    merging.given, merging.corrected = features.given, features.corrected
    merging.running = features.running
    if features.given or plan.is_empty:
        if plan.statistics and (
            call.mean or call.var or call.rstd or call.count or call.running_mean.data
        ):
            add(plan, MERGE_MOMENTS, over_statistics(plan, NULL), merging)
        if not plan.is_empty and (call.y.data or call.total.data):
            features.running = False
            add(plan, NORMALIZE, streamed(plan, items, plan.values, FOR_Y), features)
        return
    if held_doubly(plan, &tour) or held(plan, &tour, plan.values):
        add(plan, FORWARD_HELD, tour, features)
        return

    features.running = False
    loading = features
    tour = streamed(plan, items, plan.values, FOR_MOMENTS)
    cdef Space partials = partials_of(plan, &tour, items, 5 if plan.in_double else 3)  # PivotSums
    loading.y = loading.weight = loading.bias = ABSENT
    loading.activation = IDENTITY
    add(plan, CHUNK_MOMENTS, tour, loading)
    add(plan, MERGE_MOMENTS, over_statistics(plan, &partials), merging)
    if call.y.data:
        features.residual, plan.passes_statistics = ABSENT, True
        add(plan, NORMALIZE, streamed(plan, items, plan.values, FOR_Y), features)


cdef bint held_doubly(const GpuPlan* plan, Tour* tour) noexcept:
    """Twice as many 16-bit values share the cost of a statistic, where registers allow."""
    if plan.widest != 8 or plan.features.residual != ABSENT or plan.features.masked:
        return False
    return held(plan, tour, 2 * plan.values) and is_whole(tour) and tour.width == 8


cdef void plan_requantize(GpuPlan* plan, const Call* call) noexcept:
    cdef Tour tour
    begin(plan, call, 16)
    if not plan.is_empty:
        tour = streamed(plan, streaming_items(plan), 2 * plan.values, FOR_Y)
        add(plan, REQUANTIZE, tour, plan.features)


cdef void plan_backward(GpuPlan* plan, const Call* call) noexcept:
    """dx may replace dy or x, so it is always written by the last kernel that reads them."""
    cdef bint parameters = call.dweight.data != NULL or call.dbias.data != NULL
    cdef Space nothing
    cdef Tour tour
    begin(plan, call)
    if call.activation == IDENTITY:
        plan.features.bias = ABSENT
    if plan.is_empty:
        plan.passes_statistics, nothing.rank = True, 0
        append(&nothing, plan.weights, 0, 0, 1)
        append(&nothing, 0, 0, 0, 0)
        if parameters and plan.weights:
            merge_parameters(plan, nothing, FLOAT64)
        if call.count and plan.statistics:
            add(plan, MERGE_SUMS, over_statistics(plan, NULL), NO_FEATURES)
        return

    # With one weight for each value, as in layer norm, a thread also keeps sums for each.
    tour = divided(plan, &plan.levels, REDUCED | UNWEIGHTED)
    cdef bint by_value = plan.extent > 1 and not tour.items.rank
    if held(plan, &tour, plan.values // 2 if by_value else plan.values):
        plan_held_backward(plan, &tour, parameters, by_value and plan.weights == plan.extent)
    else:
        plan_streamed_backward(plan, parameters, call.count != NULL)


cdef Index sum_planes(const GpuPlan* plan) noexcept:
    return 3 if plan.features.masked else 1 + plan.features.centred


cdef Features summing(const GpuPlan* plan) noexcept:
    cdef Features features = plan.features
    features.dx = features.dtotal = ABSENT
    features.given = False
    return features


cdef void merge_parameters(GpuPlan* plan, Space partials, int dtype) noexcept:
    cdef int d
    for d in range(partials.rank):
        partials.of[d].stride[STATISTIC] = 0  # It reads none, so more of its loops can be joined.
    cdef Tour tour = divided(plan, &partials, UNWEIGHTED)
    cdef Features features = NO_FEATURES
    cdef const Dimension* inner = &tour.cells.of[0]
    features.partials, features.centred = dtype, plan.features.centred
    merge(&tour, inner.stride[DATA] == 1 and inner.size >= 8)
    add(plan, MERGE_PARAMETERS, tour, features)


cdef void plan_parameter_pass(GpuPlan* plan, Features features) noexcept:
    cdef Tour tour = streamed(plan, UNWEIGHTED, plan.values // 2, FOR_SUMS)
    cdef Space partials = partials_of(plan, &tour, UNWEIGHTED, sum_planes(plan))
    add(plan, CHUNK_SUMS, tour, features)
    merge_parameters(plan, partials, FLOAT64)


cdef void plan_held_backward(
    GpuPlan* plan, Tour* tour, bint parameters, bint keeps_columns
) noexcept:
    cdef Features features = plan.features
    cdef Space partials
    cdef Index turns = ceil_div(plan.statistics, teams(tour)), one_wave, plane
    if parameters and keeps_columns:
        one_wave = ceil_div(turns * tour.threads, tuning.resident_threads)
        tour.rounds = max(one_wave, ceil_div(tuning.least_rows, teams(tour)))
        tour.rounds = min(tour.rounds, tuning.most_rounds, turns)
        features.partials = FLOAT64 if plan.in_double else FLOAT32
        plane, partials.rank = blocks(tour) * plan.extent, 0
        reserve(plan, plane, ceil_div(plane * (1 + features.centred), 1 if plan.in_double else 2))
        append(&partials, plan.extent, 1, 0, 1)
        append(&partials, blocks(tour), plan.extent, 0, 0)
    elif parameters and varies(&tour.items, WEIGHT):
        plan_parameter_pass(plan, summing(plan))
    elif parameters:
        features.partials = FLOAT64
        partials = partials_of(plan, tour, REDUCED, sum_planes(plan))
    add(plan, BACKWARD_HELD, tour[0], features)
    if features.partials != ABSENT:
        merge_parameters(plan, partials, features.partials)


cdef void plan_streamed_backward(GpuPlan* plan, bint parameters, bint counts) noexcept:
    cdef Features features = plan.features, merging = NO_FEATURES
    cdef int items = streaming_items(plan)
    if plan.run >= tuning.run_packs * plan.widest:
        items = REDUCED | UNWEIGHTED  # Each channel of a group is a cell, so one pass serves all.
    cdef Tour tour = streamed(plan, items, plan.values // 2, FOR_SUMS)
    cdef bint weight_moves = varies(&tour.items, WEIGHT)
    cdef bint projects = features.dx != ABSENT and not features.frozen
    cdef bint sums_wanted = (projects and not features.given) or (counts and features.masked)
    cdef Space partials
    plan.passes_statistics = True
    if sums_wanted or (parameters and not weight_moves):
        partials = partials_of(plan, &tour, items, sum_planes(plan))
        add(plan, CHUNK_SUMS, tour, summing(plan))
    if parameters and not weight_moves:
        merge_parameters(plan, partials, FLOAT64)
    if projects or counts:
        merging.weight = ABSENT if weight_moves else features.weight
        merging.partials, merging.masked = FLOAT64, features.masked and sums_wanted
        merging.centred, merging.scaling = features.centred, features.scaling
        merging.given = features.given
        add(plan, MERGE_SUMS, over_statistics(plan, &partials if sums_wanted else NULL), merging)
    features.given = False
    if parameters and weight_moves:
        plan_parameter_pass(plan, features)  # which writes dx on its way
    elif features.dx != ABSENT:
        add(plan, INPUT_GRADIENT, streamed(plan, items, plan.values // 2, FOR_DX), features)
