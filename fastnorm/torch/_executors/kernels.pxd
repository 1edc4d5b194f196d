# The places of a Spec's fields.
cdef enum:
    KIND, EPS, ACTIVATION, NEGATIVE_SLOPE, AXIS, GROUPS, FROZEN, PROCESS_GROUP
    NORMALIZE_VARIANCE, EPS_MODE

cpdef shared_moments(spec, x, mask)
cpdef forward(
    spec, x, weight, bias, mask=*, running=*, bint return_stats=*, moments=*, residual=*
)
cpdef backward(spec, dy, x, weight, bias, mask, stats, needs, dtotal=*)
