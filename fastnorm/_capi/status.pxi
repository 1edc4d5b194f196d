# What each status means. From the includer: capi.pxd's names.

cdef const char* status_message(int status) noexcept nogil:
    if status == SUCCESS:
        return "success"
    if status == OUT_OF_MEMORY:
        return "scratch memory could not be allocated"
    if status == NULL_POINTER:
        return "a required pointer is NULL"
    if status == MISALIGNED_POINTER:
        return "an array is not aligned to the size of its elements"
    if status == OVERLAPPING_ARRAYS:
        return (
            "an output overlaps another array; it may only be the very memory of a full-size "
            "input of its type"
        )
    if status == BAD_DTYPE:
        return (
            "a type must be FLOAT16, BFLOAT16, FLOAT32 or FLOAT64; x may also be UINT8, INT16 or "
            "UINT16, except in a backward or add_* function"
        )
    if status == BAD_SHAPE:
        return "rank must be from 0 to 64, and the sizes must not be negative or exceed memory"
    if status == BAD_AXIS:
        return (
            "channel_axis and the bits of axes must name axes of x, and channel_axis must not be "
            "the batch axis 0 of instance or group norm"
        )
    if status == BAD_NUM_GROUPS:
        return "num_groups must be positive and divide the number of channels"
    if status == BAD_EPS:
        return "eps must be finite and not negative"
    if status == BAD_EPS_MODE:
        return "eps_mode must be INSIDE_SQRT or OUTSIDE_SQRT"
    if status == BAD_MOMENTUM:
        return "momentum must be from 0 to 1"
    if status == BAD_RUNNING_STATISTICS:
        return "running_mean and running_var must be given both or neither"
    if status == BAD_ACTIVATION:
        return "the activation must be one of the constants, and negative_slope must be finite"
    if status == BAD_MASK_SHAPE:
        return "each size of the mask must be 1 or that of x"
    if status == UNINITIALIZED_OPTIONS:
        return "options must be NULL or have been set up by init_options"
    if status == UNSUPPORTED_OPTION:
        return "an option is set that this function does not have"
    return "unknown status"
