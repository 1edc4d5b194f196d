# Python's options as C values, which the request then checks. It needs nothing from the includer.
# The usual type of each is read here, and any other goes to _checks.py.

from cpython.pyport cimport PY_SSIZE_T_MAX

from fastnorm import _checks, _codes

cdef dict ACTIVATIONS = {
    code.name.lower() if code else None: int(code) for code in _codes.Activation
}
cdef dict EPS_MODES = {
    code.name.lower(): int(code) for code in _codes.Scaling if code != _codes.Scaling.NONE
}


cdef inline bint flag(value, str name) except -1:
    return value is True or (value is not False and _checks.flag(value, name))


cdef inline double real(value, str name) except? -1:
    return value if type(value) is float else _checks.real(value, name)


cdef Py_ssize_t integer(value, str name) except? -1:
    try:
        return value if type(value) is int else _checks.integer(value, name)
    except OverflowError:
        return PY_SSIZE_T_MAX  # No step accepts it.


cdef inline int choice(value, str name, dict choices) except -1:
    code = choices.get(value) if value is None or type(value) is str else None
    return _checks.choice(value, name, choices) if code is None else code


cdef tuple three_flags(needs):
    if type(needs) is not tuple or len(<tuple>needs) != 3:
        needs = _checks.needs(needs)
    dx, dweight, dbias = <tuple>needs
    name = "an entry of needs"
    return flag(dx, name), flag(dweight, name), flag(dbias, name)
