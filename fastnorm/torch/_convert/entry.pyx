"""A converted layer's ordinary call, in one step.

All that could change what the layer's own `forward` does is in the guards or in the call's key. The
first call with each key is tried in miniature (`trials.py`), and that `Case` serves the rest.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize

from fastnorm._arrays.views cimport View, view_of_tensor
from fastnorm._call cimport FLOAT64
from fastnorm._core.request cimport find_memory_order
from fastnorm.torch._executors.eager cimport EagerCall, is_unwatched

import torch

from fastnorm.torch import _internals
from fastnorm.torch._arguments import is_widened
from fastnorm.torch._context import has_foreign_hooks, is_transformed
from fastnorm.torch._convert import beneath
from fastnorm.torch._routes import normalize
from fastnorm.torch._spec import Running

cdef enum:
    MOST_AXES = 6
    KEY_LENGTH = 1 + 5 * (4 + 2 * MOST_AXES)

MISSING = object()
cdef object missing = MISSING
cdef object Tensor = torch.Tensor, is_grad_enabled = torch.is_grad_enabled
cdef object in_function_mode = _internals.in_function_mode
cdef tuple MEMBERS = _internals.MEMBERS


cpdef member(dict own, name):
    """A tensor or child of the layer whose `__dict__` this is. A plain attribute hides the rest."""
    found = own.get(name, missing)
    for holder in MEMBERS:
        if found is not missing:
            break
        found = (<object>own[holder]).get(name, missing)
    return found


@cython.final
cdef class Case:
    """What to run for the calls of one key.

    `momentum` is None unless the running statistics are used. x is first copied, if there is an
    `order` for its axes, and computed in the `wide` type. y is cast, if there is a `narrow` one.
    """

    cdef readonly object spec, momentum, order, wide, narrow
    cdef readonly bint counts

    def __init__(self, spec, momentum, counts, order, wide, narrow):
        self.spec, self.momentum, self.counts = spec, momentum, counts
        self.order, self.wide, self.narrow = order, wide, narrow


cdef struct Key:
    int length
    Py_ssize_t items[KEY_LENGTH]


cdef inline void add(Key* key, Py_ssize_t item) noexcept:
    key.items[key.length] = item
    key.length += 1


cdef int add_tensor(Key* key, View array, bint has_grad) except -1:
    """Whether autograd follows it, or 2 if no case can serve it."""
    cdef int follows = has_grad and array.obj.requires_grad
    if array.rank > MOST_AXES or array.element.dtype > FLOAT64:
        return 2
    add(key, array.rank)
    add(key, array.element.dtype)
    add(key, array.device)
    add(key, follows)
    return follows


cdef bint add_layout(Key* key, View x, unsigned long long fixed, list layout) except -1:
    """The order of x's axes, the gaps between them, and which have size 1, or a `fixed` size."""
    cdef int order[MOST_AXES]
    cdef Py_ssize_t dense = x.element.size
    cdef int i, axis
    find_memory_order(x.rank, x.sizes, x.steps, order)
    for i in reversed(range(x.rank)):
        axis = order[i]
        if x.steps[axis] < dense or x.sizes[axis] == 0:
            return False
        add(key, 2 * axis + (x.steps[axis] > dense))
        add(key, x.sizes[axis] if fixed >> axis & 1 else min(x.sizes[axis], 2))
        if layout is not None:
            layout.append((axis, x.steps[axis] > dense))
        dense = x.steps[axis] * x.sizes[axis]
    return True


cdef class Entry:
    """The part of a `Form` that each call passes through. `forms.py` explains the attributes."""

    cdef public object cls, keyword
    cdef public tuple axes, names, then, guards, settings, presence
    cdef public bint adds_one, flattens
    cdef public dict cases

    cpdef bint holds(self, layer) except -1:
        """Whether the layer's code and settings are those that were probed."""
        cdef dict own = layer.__dict__
        if type(layer) is not self.cls:
            return False
        for owner, name, value in self.guards:
            found = (<dict>owner).get(name) if type(owner) is dict else getattr(owner, name, None)
            if found is not value and found != value:
                return False
        for name, value in self.settings:
            found = own.get(name, missing)
            if found is not value and (type(found) is not type(value) or found != value):
                return False
        for name, is_none in self.presence:
            found = member(own, name)
            if found is missing or (found is None) != is_none:
                return False
        return True

    def run(self, layer, tuple inputs, dict keywords):
        """The layer's result, or None if the call is not an ordinary one."""
        cdef bint is_watched = not is_unwatched()
        cdef Case case
        if len(inputs) + len(keywords) != 1 or (is_watched and not is_in_checkpoint()):
            return None
        x = inputs[0] if inputs else keywords.get(self.keyword)
        if not (isinstance(x, Tensor) and self.holds(layer)):
            return None
        if in_function_mode():
            with _internals.outside_torch_function():
                y, case = self.find_and_compute(layer, x, is_watched)
        else:
            y, case = self.find_and_compute(layer, x, is_watched)
        if case is None:
            return None
        if case.narrow is not None:
            y = y.to(case.narrow)
        for name in self.then:
            y = member(layer.__dict__, name)(y)
        return y

    cdef tuple find_and_compute(self, layer, x, bint is_watched):
        cdef dict own = layer.__dict__
        cdef bint has_grad = is_grad_enabled()
        cdef View array, source = view_of_tensor(x)
        cdef list views = [], layout
        cdef Key key
        cdef unsigned long long fixed = 0
        cdef int i, axis, follows
        key.length = 0
        if source is None or (follows := add_tensor(&key, source, has_grad)) > 1:
            return None, None
        for axis in self.axes:
            if not -source.rank <= axis < source.rank:
                return None, None
            fixed |= 1 << (axis + source.rank * (axis < 0))
        if not add_layout(&key, source, fixed, None) or (source.device >= 0 and is_widened(x)):
            return None, None
        for name in self.names:
            tensor = None if name is None else member(own, name)
            array = view_of_tensor(tensor) if isinstance(tensor, Tensor) else None
            views.append(array)
            if tensor is None:
                add(&key, -1)
            elif array is None or (follows := follows | add_tensor(&key, array, has_grad)) > 1:
                return None, None
            else:
                for i in range(array.rank):
                    add(&key, array.sizes[i])
        add(&key, bool(own.get("training")))

        text = PyBytes_FromStringAndSize(<char*>key.items, key.length * sizeof(Py_ssize_t))
        case = self.cases.get(text, missing)
        if case is missing:
            key.length, layout = 0, []
            add_layout(&key, source, fixed, layout)
            case = self.learn(text, layer, x, layout)
        if case is None:
            return None, None
        return self.compute(layer, <Case>case, source, views, follows, is_watched), case

    def try_on(self, layer, Case case, x):
        """For the trials: the norm's result, before any child has had it."""
        tensors = [None if name is None else member(vars(layer), name) for name in self.names]
        views = [None if tensor is None else view_of_tensor(tensor) for tensor in tensors]
        records = any([tensor is not None and tensor.requires_grad for tensor in (x, *tensors)])
        y = self.compute(layer, case, view_of_tensor(x), views, records, False)
        return y if case.narrow is None else y.to(case.narrow)

    cdef compute(self, layer, Case case, View source, list views, bint records, bint is_watched):
        cdef EagerCall call = EagerCall.__new__(EagerCall)
        call.spec, call.x, call.weight, call.bias = case.spec, source, views[0], views[1]
        x, weight, bias = source.obj, tensor_of(views[0]), tensor_of(views[1])
        if case.order is not None:
            copy = torch.empty_permuted(x.shape, case.order, dtype=case.wide, device=x.device)
            call.x = x = copy.copy_(x)
        if self.flattens and weight is not None:
            call.weight = weight = weight.flatten()
        if self.flattens and bias is not None:
            call.bias = bias = bias.flatten()
        if self.adds_one:
            call.weight = weight = 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))
        if case.counts:  # First: checkpointing abandons its second run once the norm has saved x.
            member(layer.__dict__, "num_batches_tracked").add_(1)
        if case.momentum is not None:
            call.running = views[2], views[3], case.momentum
        if not is_watched:
            return call.run(x, weight, bias, None, records)
        running = call.running and Running(tensor_of(views[2]), tensor_of(views[3]), case.momentum)
        return normalize(case.spec, x, weight, bias, None, running)


cdef inline tensor_of(array):
    return None if array is None else (<View>array).obj


cdef bint is_in_checkpoint() except -1:
    """Whether the kernels must run though a mode is watching. `beneath.py` says why."""
    return has_foreign_hooks() and beneath.is_wanted() and not is_transformed()
