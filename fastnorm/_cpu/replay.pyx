"""Repeats a call without repeating its checks and planning, which outlast a small kernel.

A builder's decisions depend only on its arguments' signature. So its Task is kept under that
signature, with each array replaced by a slot: a note of which argument or step it came from.
"""

cimport cython

from fastnorm._call cimport Call
from fastnorm._cpu.backend cimport Entry, execute, translate

from collections import Counter

from numpy import errstate

from fastnorm._arrays import CPU
from fastnorm._cpu.backend import OFFSETS

include "signature.pxi"

cdef enum:
    MOST_REPLAYS = 4096
    MOST_SLOTS = 64  # the arguments that are arrays, None, then what the steps made

cdef dict replays = {}


cdef struct Binding:
    Py_ssize_t offset  # in a Call
    int slot


cdef inline list gather(PyObject** objects, list slots):
    return [<object>objects[<int>slot] for slot in slots]


cdef inline object take(tuple step, PyObject** objects):
    function, sources = step
    return function(*gather(objects, sources)) if sources else function()


@cython.final
cdef class Replay:
    cdef Call call
    cdef Entry entry
    cdef Binding bindings[MOST_SLOTS]
    cdef int binding_count
    cdef object launcher  # On a GPU, it takes the place of the call and its entry.
    cdef list steps, deliveries  # functions, with the slots of their sources
    cdef list results, written_tensors  # slots
    cdef bint computes  # some step does more than allocate
    cdef list pinned
    cdef object finish

    cdef run(self, const Signature* signature):
        if self.launcher is not None:
            with self.launcher.activate(), errstate(all="ignore"):
                return self.perform(signature)
        if not self.computes:
            return self.perform(signature)
        with errstate(all="ignore"):
            return self.perform(signature)

    cdef perform(self, const Signature* signature):
        cdef PyObject* objects[MOST_SLOTS]
        cdef char* addresses[MOST_SLOTS]
        cdef int i, slot, arrays = signature.arrays
        memcpy(objects, signature.objects, arrays * sizeof(PyObject*))
        objects[arrays] = <PyObject*>None
        made = []
        for step in self.steps:
            array = take(step, objects)
            made.append(array)
            objects[arrays + len(made)] = <PyObject*>array
        for i in range(self.binding_count):
            slot = self.bindings[i].slot
            addresses[i] = (
                signature.starts[slot] if slot < arrays else address_of(<object>objects[slot])
            )

        self.run_kernels(addresses)

        for step in self.deliveries:
            take(step, objects)
        if self.written_tensors:
            increment_versions(gather(objects, self.written_tensors))
        if self.finish is None:
            return <object>objects[<int>self.results[0]]
        return self.finish(*gather(objects, self.results))

    cdef run_kernels(self, char** addresses):
        cdef Call call = self.call
        cdef int i
        if self.launcher is not None:
            return self.launcher.launch([<size_t>addresses[i] for i in range(self.binding_count)])
        for i in range(self.binding_count):
            (<char**>(<char*>&call + self.bindings[i].offset))[0] = addresses[i]
        execute(self.entry, &call)


cdef Replay record(task, const Signature* signature, list pinned):
    """None if the task depends on more than the signature."""
    objects = [<object>signature.objects[i] for i in range(signature.arrays)]
    if Counter(map(id, objects)) - Counter(map(id, task.accepted)):
        return None  # An array's values were read, as for an option.
    objects += [None] + [step.made for step in task.steps]
    if len(objects) > MOST_SLOTS:
        return None
    slots = {id(obj): slot for slot, obj in reversed(list(enumerate(objects)))}
    if not slots.keys() >= set(map(id, task.accepted)):
        return None  # An array was made from a sequence or a number.

    cdef Replay replay = Replay.__new__(Replay)
    if task.device == CPU:
        replay.entry = translate(task.plan.geometry, task.call, &replay.call)
        names = [name for name in OFFSETS if getattr(task.call, name, None)]
    else:
        from fastnorm._gpu.backend import prepare

        replay.launcher = prepare(task.plan.geometry, task.call)
        names = replay.launcher.arrays
    replay.binding_count = len(names)
    for i, name in enumerate(names):
        replay.bindings[i] = Binding(OFFSETS[name], slots[id(getattr(task.call, name).obj)])
    replay.steps, replay.deliveries = [
        [(step.function, [slots[id(source)] for source in step.sources]) for step in steps]
        for steps in (task.steps, task.deliveries)
    ]
    replay.computes = any([step.sources for step in task.steps + task.deliveries])
    replay.results = [slots[id(result)] for result in task.results]
    replay.written_tensors = [
        slots[id(target.given)] for target in task.targets if is_tensor(target.given)
    ]
    replay.finish = task.finish
    replay.pinned = pinned
    return replay


def run(*arguments):
    """The result of `build(*rest).run()`, where the arguments are `build, *rest`."""
    cdef Signature signature
    key = sign(&signature, arguments, None)
    replay = replays.get(key)
    if replay is not None:
        return (<Replay>replay).run(&signature)

    task = arguments[0](*arguments[1:])
    result = task.run()
    pinned = []
    key = sign(&signature, arguments, pinned) if task.replayable else None
    if key is not None and (replay := record(task, &signature, pinned)) is not None:
        if len(replays) >= MOST_REPLAYS:
            forget()
        replays[key] = replay
    return result


def forget():
    replays.clear()
