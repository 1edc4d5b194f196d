"""The C API, which capi.pxd describes. Importing this module picks the instruction set."""

include "_capi/status.pxi"
include "_capi/options.pxi"
include "_capi/arguments.pxi"
include "_capi/run.pxi"


cdef int api_version() noexcept nogil:
    return API_VERSION


cdef int batch_norm(
    const void* x, int dtype, int rank, const Py_ssize_t* shape, int channel_axis,
    const void* weight, const void* bias, int parameter_dtype,
    void* running_mean, void* running_var, int running_dtype,
    bint training, double momentum, bint unbiased, double eps,
    void* y, double* mean, double* rstd, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, BATCH_OPTIONS)
    over_batch(&request, channel_axis)
    take_input(&request, x, dtype)
    take_parameters(&request, weight, bias, NULL, NULL, parameter_dtype, options)
    take_running(&request, running_mean, running_var, running_dtype, training, momentum, unbiased)
    return run_forward(&request, eps, y, mean, rstd, options)


cdef int batch_norm_backward(
    const void* dy, const void* x, int dtype, int rank, const Py_ssize_t* shape, int channel_axis,
    const void* weight, const void* bias, int parameter_dtype,
    const double* mean, const double* rstd, bint frozen,
    void* dx, void* dweight, void* dbias, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, BATCH_OPTIONS)
    over_batch(&request, channel_axis)
    take_gradient(&request, dy, dtype, NULL, x, dtype)
    take_parameters(&request, weight, bias, dweight, dbias, parameter_dtype, options)
    request.call.frozen = frozen != 0
    return run_backward(&request, mean, rstd, dx, options)


cdef int instance_norm(
    const void* x, int dtype, int rank, const Py_ssize_t* shape, int channel_axis,
    const void* weight, const void* bias, int parameter_dtype, double eps,
    void* y, double* mean, double* rstd, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, GROUP_OPTIONS)
    over_instances(&request, channel_axis)
    take_input(&request, x, dtype)
    take_parameters(&request, weight, bias, NULL, NULL, parameter_dtype, options)
    return run_forward(&request, eps, y, mean, rstd, options)


cdef int instance_norm_backward(
    const void* dy, const void* x, int dtype, int rank, const Py_ssize_t* shape, int channel_axis,
    const void* weight, const void* bias, int parameter_dtype,
    const double* mean, const double* rstd,
    void* dx, void* dweight, void* dbias, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, GROUP_OPTIONS)
    over_instances(&request, channel_axis)
    take_gradient(&request, dy, dtype, NULL, x, dtype)
    take_parameters(&request, weight, bias, dweight, dbias, parameter_dtype, options)
    return run_backward(&request, mean, rstd, dx, options)


cdef int group_norm(
    const void* x, int dtype, int rank, const Py_ssize_t* shape, int channel_axis,
    Py_ssize_t num_groups, const void* weight, const void* bias, int parameter_dtype, double eps,
    void* y, double* mean, double* rstd, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, GROUP_OPTIONS)
    over_groups(&request, channel_axis, num_groups)
    take_input(&request, x, dtype)
    take_parameters(&request, weight, bias, NULL, NULL, parameter_dtype, options)
    return run_forward(&request, eps, y, mean, rstd, options)


cdef int group_norm_backward(
    const void* dy, const void* x, int dtype, int rank, const Py_ssize_t* shape, int channel_axis,
    Py_ssize_t num_groups, const void* weight, const void* bias, int parameter_dtype,
    const double* mean, const double* rstd,
    void* dx, void* dweight, void* dbias, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, GROUP_OPTIONS)
    over_groups(&request, channel_axis, num_groups)
    take_gradient(&request, dy, dtype, NULL, x, dtype)
    take_parameters(&request, weight, bias, dweight, dbias, parameter_dtype, options)
    return run_backward(&request, mean, rstd, dx, options)


cdef int layer_norm(
    const void* x, int dtype, int rank, const Py_ssize_t* shape, unsigned long long axes,
    const void* weight, const void* bias, int parameter_dtype, double eps,
    void* y, double* mean, double* rstd, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, ACTIVATION | MASK)
    over_axes(&request, axes)
    take_input(&request, x, dtype)
    take_parameters(&request, weight, bias, NULL, NULL, parameter_dtype, options)
    return run_forward(&request, eps, y, mean, rstd, options)


cdef int layer_norm_backward(
    const void* dy, const void* x, int dtype, int rank, const Py_ssize_t* shape,
    unsigned long long axes, const void* weight, const void* bias, int parameter_dtype,
    const double* mean, const double* rstd,
    void* dx, void* dweight, void* dbias, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, ACTIVATION | MASK)
    over_axes(&request, axes)
    take_gradient(&request, dy, dtype, NULL, x, dtype)
    take_parameters(&request, weight, bias, dweight, dbias, parameter_dtype, options)
    return run_backward(&request, mean, rstd, dx, options)


cdef int rms_norm(
    const void* x, int dtype, int rank, const Py_ssize_t* shape, unsigned long long axes,
    const void* weight, int parameter_dtype, double eps,
    void* y, double* rstd, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, ACTIVATION | MASK)
    request.call.centred = False
    over_axes(&request, axes)
    take_input(&request, x, dtype)
    take_parameters(&request, weight, NULL, NULL, NULL, parameter_dtype, options)
    return run_forward(&request, eps, y, NULL, rstd, options)


cdef int rms_norm_backward(
    const void* dy, const void* x, int dtype, int rank, const Py_ssize_t* shape,
    unsigned long long axes, const void* weight, int parameter_dtype, const double* rstd,
    void* dx, void* dweight, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, ACTIVATION | MASK)
    request.call.centred = False
    over_axes(&request, axes)
    take_gradient(&request, dy, dtype, NULL, x, dtype)
    take_parameters(&request, weight, NULL, dweight, NULL, parameter_dtype, options)
    return run_backward(&request, NULL, rstd, dx, options)


cdef int mvn(
    const void* x, int dtype, int rank, const Py_ssize_t* shape, unsigned long long axes,
    bint normalize_variance, double eps, int eps_mode,
    void* y, double* mean, double* rstd, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, MASK | MOMENTS)
    over_axes(&request, axes)
    take_input(&request, x, dtype)
    take_scaling(&request, normalize_variance, eps_mode)
    return run_forward(&request, eps, y, mean, rstd, options)


cdef int mvn_backward(
    const void* dy, const void* x, int dtype, int rank, const Py_ssize_t* shape,
    unsigned long long axes, bint normalize_variance, double eps, int eps_mode,
    const double* mean, const double* rstd, void* dx, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, MASK | MOMENTS)
    over_axes(&request, axes)
    take_gradient(&request, dy, dtype, NULL, x, dtype)
    take_scaling(&request, normalize_variance, eps_mode)
    take_eps(&request, eps)
    return run_backward(&request, mean, rstd, dx, options)


cdef int add_layer_norm(
    const void* x, int dtype, const void* residual, int residual_dtype,
    int rank, const Py_ssize_t* shape, unsigned long long axes,
    const void* weight, const void* bias, int parameter_dtype, double eps,
    void* y, void* total, double* mean, double* rstd, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, ACTIVATION)
    over_axes(&request, axes)
    take_sum(&request, x, dtype, residual, residual_dtype, total)
    take_parameters(&request, weight, bias, NULL, NULL, parameter_dtype, options)
    return run_forward(&request, eps, y, mean, rstd, options)


cdef int add_layer_norm_backward(
    const void* dy, int dtype, const void* dtotal, const void* total, int total_dtype,
    int rank, const Py_ssize_t* shape, unsigned long long axes,
    const void* weight, const void* bias, int parameter_dtype,
    const double* mean, const double* rstd,
    void* dx, void* dweight, void* dbias, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, ACTIVATION)
    over_axes(&request, axes)
    take_gradient(&request, dy, dtype, dtotal, total, total_dtype)
    take_parameters(&request, weight, bias, dweight, dbias, parameter_dtype, options)
    return run_backward(&request, mean, rstd, dx, options)


cdef int add_rms_norm(
    const void* x, int dtype, const void* residual, int residual_dtype,
    int rank, const Py_ssize_t* shape, unsigned long long axes,
    const void* weight, int parameter_dtype, double eps,
    void* y, void* total, double* rstd, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, ACTIVATION)
    request.call.centred = False
    over_axes(&request, axes)
    take_sum(&request, x, dtype, residual, residual_dtype, total)
    take_parameters(&request, weight, NULL, NULL, NULL, parameter_dtype, options)
    return run_forward(&request, eps, y, NULL, rstd, options)


cdef int add_rms_norm_backward(
    const void* dy, int dtype, const void* dtotal, const void* total, int total_dtype,
    int rank, const Py_ssize_t* shape, unsigned long long axes,
    const void* weight, int parameter_dtype, const double* rstd,
    void* dx, void* dweight, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, ACTIVATION)
    request.call.centred = False
    over_axes(&request, axes)
    take_gradient(&request, dy, dtype, dtotal, total, total_dtype)
    take_parameters(&request, weight, NULL, dweight, NULL, parameter_dtype, options)
    return run_backward(&request, NULL, rstd, dx, options)


cdef int moments(
    const void* x, int dtype, int rank, const Py_ssize_t* shape, unsigned long long axes,
    long long* count, double* mean, double* var, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, MASK)
    over_axes(&request, axes)
    take_input(&request, x, dtype)
    return run_moments(&request, count, mean, var)


cdef int group_moments(
    const void* x, int dtype, int rank, const Py_ssize_t* shape, int channel_axis,
    Py_ssize_t num_groups, long long* count, double* mean, double* var, const Options* options,
) noexcept nogil:
    cdef Request request
    begin(&request, rank, shape, options, MASK)
    over_groups(&request, channel_axis, num_groups)
    take_input(&request, x, dtype)
    return run_moments(&request, count, mean, var)
