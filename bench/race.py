"""Check and time fastnorm, its peers and a copy on one case."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from bench.case import Case
from bench.inputs import Inputs
from bench.libraries import WITH_BACKWARD, Form, ours, peer_forms
from bench.machine import OtherLoad
from bench.options import Options
from bench.reference import Reference
from bench.report import Row
from bench.timing import Call, measure, ratio

# Loose, so that a peer is left out only for a wrong answer, and not for a rough one.
PEER_TOLERANCE = 0.05
OUR_TOLERANCE = 2e-5

Check = Callable[[torch.Tensor], float]


class WrongResult(AssertionError):
    """One of fastnorm's own."""


def race(
    case: Case,
    options: Options,
    peers: Sequence[str],
    *,
    into: bool = True,
    backward_peers: bool = True,
    plain: Case | None = None,
) -> Row:
    """Return seconds per call under each contender's name, with the ratios between them.

    Those of `peers` that `options` allows take part. `into` adds fastnorm with `out=`, and
    `backward_peers` adds the peers' forward plus backward. `plain` is a simpler case for
    fastnorm to run on the same input.
    """
    load = OtherLoad()
    inputs = Inputs(case)
    peers = [peer for peer in peers if peer in options.peers]
    backward = options.backward and not case.is_integer
    reference = Reference(inputs, backward=backward)
    field = _Field(inputs, copy=copy_call(inputs))
    if plain:
        simpler = Inputs(plain)
        simpler.x = inputs.x
        field.enter_ours("plain", ours.forward(simpler), Reference(simpler).y_error)

    # Inference mode spares PyTorch's forward the cost of passing through autograd.
    with torch.inference_mode():
        field.enter_ours("fastnorm", ours.forward(inputs), reference.y_error)
        if into:
            field.enter_ours("out", ours.forward_into(inputs), reference.y_error)
        for peer in peers:
            field.enter_peer(peer, peer_forms(peer, inputs), reference.y_error)
        seconds = field.run(options.rounds, pause=bool(peers))
    if backward:
        field.enter_ours("fastnorm_step", ours.forward_backward(inputs), reference.dx_error)
        for peer in peers:
            if backward_peers and peer in WITH_BACKWARD:
                forms = peer_forms(peer, inputs, backward=True)
                field.enter_peer(f"{peer}_step", forms, reference.dx_error)
        seconds |= field.run(options.rounds, pause=bool(peers))

    return to_row(inputs, seconds, peers) | {
        "forms": field.forms,
        "wrong": field.wrong,
        "other_load": load.harmful_cores(),
    }


def to_row(inputs: Inputs, seconds: dict[str, float], peers: Sequence[str]) -> Row:
    best = min((peer for peer in peers if peer in seconds), key=seconds.get, default=None)
    steps = [seconds[f"{peer}_step"] for peer in peers if f"{peer}_step" in seconds]
    return {
        "name": inputs.case.name,
        "bytes": inputs.x.nbytes,
        **seconds,
        **{f"{name}_copies": time / seconds["copy"] for name, time in seconds.items()},
        **{f"{peer}_lead": ratio(seconds.get(peer), seconds["fastnorm"]) for peer in peers},
        "best_peer": best,
        "lead": ratio(seconds.get(best), seconds["fastnorm"]),
        "step_lead": ratio(min(steps, default=None), seconds.get("fastnorm_step")),
        "over_plain": ratio(seconds["fastnorm"], seconds.get("plain")),
    }


def copy_call(inputs: Inputs) -> Call:
    """The floor: PyTorch's threaded, vectorized copy of the input into a reused buffer."""
    target = inputs.out if inputs.y_dtype == inputs.dtype else inputs.empty(inputs.dtype)
    source, target = (inputs.in_memory_order(tensor).view(-1) for tensor in (inputs.x, target))
    return partial(target.copy_, source)


def checked(form: Form, check: Check, inputs: Inputs) -> Call:
    """Return one of fastnorm's calls, or raise if its result is wrong."""
    error = check(form.result())
    if not error <= OUR_TOLERANCE + torch.finfo(inputs.y_dtype).eps:
        raise WrongResult(f"fastnorm ({form.name}) errs by {error:.2g} on {inputs.case.name}")
    return form.call


def wrong_answers(rows: Iterable[Row]) -> list[str]:
    """A note on the peers that a row left out for their results, if there are any."""
    wrong = [f"{peer} on {row['name']}" for row in rows for peer in row["wrong"]]
    return [f"Not timed, since the result was wrong: {'; '.join(wrong)}."] if wrong else []


class _Field:
    """The contenders that have passed their check and wait to be timed."""

    def __init__(self, inputs: Inputs, **calls: Call) -> None:
        self.inputs, self.calls = inputs, calls
        self.forms: dict[str, str] = {}
        self.wrong: list[str] = []

    def enter_ours(self, name: str, form: Form, check: Check) -> None:
        self.calls[name] = checked(form, check, self.inputs)

    def enter_peer(self, name: str, forms: Iterable[Form], check: Check) -> None:
        """Enter the fastest of the peer's forms that give the right answer."""
        offered = list(forms)
        right = {form.name: form.call for form in offered if check(form.result()) < PEER_TOLERANCE}
        if right:
            trial = measure(right, rounds=1) if len(right) > 1 else dict.fromkeys(right, 0)
            self.forms[name] = min(trial, key=trial.get)
            self.calls[name] = right[self.forms[name]]
        elif offered:
            self.wrong.append(name)

    def run(self, rounds: int, pause: bool) -> dict[str, float]:
        calls, self.calls = self.calls, {}
        return measure(calls, rounds, pause=pause)
