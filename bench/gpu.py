"""The GPU kernels on CUDA tensors, beside a device copy, PyTorch eager and torch.compile."""

from __future__ import annotations

import hashlib
import sys
import time
from collections.abc import Iterable, Mapping
from functools import partial

import torch

import fastnorm
from bench.case import Case
from bench.inputs import Inputs
from bench.libraries import Form, peer_forms, torch_eager
from bench.options import Options
from bench.race import PEER_TOLERANCE, Check, WrongResult, checked, copy_call, to_row, wrong_answers
from bench.reference import Reference
from bench.report import Report, Row, Target, worst
from bench.rows import both_layouts, tables
from bench.timing import Call, measure
from fastnorm._gpu.compiler import kernel_source

PEERS = ("eager", "compile")
QUEUED = 20  # calls between two waits for the device
SECONDS = 330  # after which no row is started; -k chooses those left out

# But for the last list, each input is at least 160 MB: over three times an H100's L2 cache.
ON_CHIP = [
    Case("layer", (524288, 96)),
    Case("layer", (65536, 768)),
    Case("layer", (131072, 768), "bfloat16"),
    Case("layer", (8192, 8192)),
    Case("rms", (32768, 4096), "bfloat16"),
    Case("instance", (64, 256, 64, 64)),
    Case("inference", (64, 256, 56, 56), channels_last=True),
]
FAR_AHEAD = [
    Case("group", (1, 128, 1024, 1024), "float16"),
    Case("instance", (1, 4, 256, 256, 256)),
    Case("group", (32, 320, 64, 64), channels_last=True),
    Case("group", (64, 320, 64, 64), "bfloat16", channels_last=True),
    Case("instance", (2, 32, 96, 96, 96), channels_last=True),
]
READ_TWICE = [
    *FAR_AHEAD,
    Case("layer", (512, 131072)),
    Case("batch", (256, 64, 56, 56)),
    Case("batch", (512, 64, 56, 56), "float16", channels_last=True),
]
FUSED = [
    Case("rms", (32768, 4096), "bfloat16", residual=True),
    *both_layouts(Case("group", (64, 320, 64, 64), "bfloat16", activation="silu")),
    Case("group", (32, 320, 64, 64), per_sample=True),
    Case("batch", (128, 256, 1600), masked=True),
]
SMALL = [Case("layer", (128, 768)), Case("group", (2, 320, 64, 64), "float16", channels_last=True)]

METHOD = (
    f"A copy is PyTorch's copy of the input on the device. {QUEUED} calls are queued between "
    "waits, so a time is the host's or the device's, whichever is longer: on the two smallest "
    "rows, the host's. Every contender allocates its results."
)


def run(options: Options) -> Report:
    if not torch.cuda.is_available():
        raise SystemExit("The gpu suite needs an NVIDIA GPU, and a build of torch for CUDA.")
    cases = [case for case in ON_CHIP + READ_TWICE + FUSED + SMALL if options.selects(case.name)]
    return race_all(cases, options, "cuda")


def race_all(cases: Iterable[Case], options: Options, place: str) -> Report:
    """A row that fails is named in the report, and the others are kept."""
    deadline, rows, wrong, left_out = time.monotonic() + SECONDS, {}, [], []
    for case in cases:
        print(f"gpu {case.name}", file=sys.stderr)
        if time.monotonic() > deadline:
            left_out.append(f"{case.name}, for lack of time")
            continue
        try:
            rows[case] = race(case, options, place)
        except WrongResult as error:
            print(error, file=sys.stderr)
            wrong.append(f"**Wrong:** {error}.")
        except torch.OutOfMemoryError:
            left_out.append(f"{case.name}, for lack of memory")
    return report(rows, wrong, left_out)


def report(rows: Mapping[Case, Row], wrong: list[str], left_out: list[str]) -> Report:
    def of(cases: Iterable[Case]) -> list[Row]:
        return [rows[case] for case in cases if case in rows]

    large = of(ON_CHIP + READ_TWICE + FUSED)
    targets = [
        Target("rows that fastnorm got wrong", len(wrong), at_most=0),
        worst("share of copy bandwidth, on chip", of(ON_CHIP), "share", at_least=0.9),
        worst("share of copy bandwidth, read twice", of(READ_TWICE), "share", at_least=0.6),
        worst("lead over eager, every large row", large, "eager_lead", at_least=1),
        worst("lead on channels-last and huge groups", of(FAR_AHEAD), "eager_lead", at_least=3),
    ]
    source = f"Kernel source: SHA-256 {hashlib.sha256(kernel_source().encode()).hexdigest()[:16]}."
    notes = [METHOD, source, *wrong, *wrong_answers(of(rows))]
    notes += [f"Left out: {'; '.join(left_out)}."] if left_out else []
    return Report("gpu", tables(of(rows)), targets, notes)


def race(case: Case, options: Options, place: str) -> Row:
    inputs = _moved(Inputs(case), place)
    reference = Reference(inputs, backward=options.backward)
    peers = [peer for peer in PEERS if peer in options.peers]
    forward, step = _our_forms(inputs)

    contenders = {
        "copy": [copy_call(inputs)],
        "fastnorm": [checked(forward, reference.y_error, inputs)],
    }
    for peer in peers:
        contenders[peer] = _right(peer_forms(peer, inputs), reference.y_error)
    if options.backward:
        contenders["fastnorm_step"] = [checked(step, reference.dx_error, inputs)]
    if options.backward and "eager" in peers:
        forms = torch_eager.forward_backward_forms(inputs)
        contenders["eager_step"] = _right(forms, reference.dx_error)

    seconds = _fastest(contenders, options.rounds, getattr(torch, place).synchronize)
    return to_row(inputs, seconds, peers) | {
        "share": seconds["copy"] / seconds["fastnorm"],
        "wrong": [name for name in contenders if name not in seconds],
    }


def _moved(inputs: Inputs, place: str) -> Inputs:
    """`Tensor.to` keeps the order in memory."""
    for name in [*vars(inputs), "dy"]:
        if isinstance(tensor := getattr(inputs, name), torch.Tensor):
            setattr(inputs, name, tensor.to(place))
    return inputs


def _our_forms(inputs: Inputs) -> tuple[Form, Form]:
    """Forward, and forward plus every gradient."""
    case, x, dy = inputs.case, inputs.x, inputs.dy
    name = f"{'add_' * case.residual}{case.op.replace('inference', 'batch')}_norm"
    parameters = [tensor for tensor in (inputs.weight, inputs.bias) if tensor is not None]
    if case.op == "group":
        parameters.insert(0, case.groups)
    shared = {"mask": inputs.mask} if case.masked else {"activation": case.activation}
    arrays = (x, inputs.residual) if case.residual else (x,)
    forward = partial(getattr(fastnorm, name), *arrays, *parameters, **shared)
    if name == "batch_norm":
        running = {"running_mean": inputs.running_mean, "running_var": inputs.running_var}
        forward = partial(forward, **running, training=case.op == "batch")
    backward = partial(getattr(fastnorm, f"{name}_backward"), dy, **shared)

    def step() -> object:
        _y, *total, stats = forward(return_stats=True)
        return backward(*((dy, *total) if total else arrays), stats, *parameters)

    return Form("forward", forward), Form("forward and backward", step)


def _right(forms: Iterable[Form], check: Check) -> list[Call]:
    return [form.call for form in forms if check(form.result()) < PEER_TOLERANCE]


def _fastest(contenders: Mapping[str, list[Call]], rounds: int, sync: Call) -> dict[str, float]:
    """Seconds per call for each contender's fastest form."""

    def queue(call: Call) -> None:
        for _ in range(QUEUED):
            call()

    queues = {
        f"{name} {i}": partial(queue, call)
        for name, calls in contenders.items()
        for i, call in enumerate(calls)
    }
    seconds = measure(queues, rounds, pause=False, sync=sync)
    return {
        name: min(seconds[f"{name} {i}"] for i in range(len(calls))) / QUEUED
        for name, calls in contenders.items()
        if calls
    }
