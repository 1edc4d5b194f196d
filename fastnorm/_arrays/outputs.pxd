# An uninitialized NumPy array with these dense strides, in elements.
cdef object new_array(int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, dtype)
