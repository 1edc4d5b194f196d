"""Run fastnorm's benchmarks: Markdown on standard output, and a JSON file for each suite."""

from __future__ import annotations

import argparse
import importlib
import sys
from dataclasses import replace
from pathlib import Path

import fastnorm
from bench.libraries import onednn
from bench.machine import OtherLoad
from bench.options import PEERS, Options
from bench.threads import set_threads

SUITES = {
    "rows": "thirty shapes from real models, forward and backward (the default)",
    "cached": "twenty layers that fit the cache, and half types against float32",
    "fresh": "a new shape for every call, against plain NumPy and torch",
    "crowded": "a process on each core, with default threads and with one each",
    "sweep": "a hundred seeded random cases, to find cliffs",
    "scaling": "threads, ten times the input, peak memory, the output's place and columns' units",
    "fusions": "masks, activations, residuals, integer input and the int8 batch norm",
    "zscores": "tables, images and Zarr stores, against SciPy, pandas, OpenCV and others",
    "series": "z-scores over windows, within groups and with weights, with each tool's error",
    "accuracy": "each library's error against the mean of the data",
    "models": "real models: time in norms after fastnorm.torch.convert, and memory saved",
    "compiled": "blocks of models under torch.compile, before and after convert",
    "gpu": "the GPU kernels (needs a device)",
    "charts": "draw the saved results of rows, accuracy and series",
}
UNTIMED = ("accuracy", "charts")


def main(arguments: list[str] | None = None) -> None:
    suites, options = parse(arguments)
    options = _find_onednn(options)
    for suite in suites:
        set_threads(options.threads)
        load = OtherLoad()
        report = importlib.import_module(f"bench.{suite}").run(options)
        if suite not in UNTIMED and (cores := load.harmful_cores()):
            warning = f"**Unreliable times:** other processes kept {cores:.1f} cores busy."
            report = replace(report, notes=[*report.notes, warning])
        if report.tables and not any(table.rows for table in report.tables):
            print(f"No row of {suite} matches -k.", file=sys.stderr)
            continue
        print(report.markdown(), flush=True)
        if report.tables:
            # A filtered run must not replace the figures of a whole one.
            folder = options.results / "filtered" if options.filters else options.results
            settings = {
                key: getattr(options, key) for key in ("threads", "rounds", "peers", "filters")
            }
            print(f"Wrote {report.save(folder, **settings)}", file=sys.stderr)


def parse(arguments: list[str] | None) -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:10}{text}" for name, text in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", default=["rows"], help="listed below")
    add(
        "-k",
        dest="filters",
        action="append",
        default=[],
        metavar="WORDS",
        help="keep the rows whose name has all of these words: -k 'group nhwc'; may be repeated",
    )
    add(
        "--peers",
        type=_peers,
        default=PEERS,
        help=f"none, or some of {','.join(PEERS)} (default: all)",
    )
    add("--rounds", type=_positive, default=Options.rounds, help="default: %(default)s")
    add("--threads", type=_positive, default=fastnorm.get_num_threads(), help="default: all")
    add("--forward-only", dest="backward", action="store_false", help="skip the backward pass")
    add("--results", type=Path, default=Options.results, help="JSON folder (default: %(default)s)")
    add("--charts", type=Path, default=Options.charts, help="chart folder (default: %(default)s)")
    chosen = vars(parser.parse_args(arguments))
    suites = chosen.pop("suites")
    for suite in suites:
        if suite not in SUITES:
            parser.error(f"no suite is named {suite!r}; choose from {', '.join(SUITES)}")
    return suites, Options(**chosen | {"filters": tuple(chosen["filters"])})


def _find_onednn(options: Options) -> Options:
    """It is the one peer that pip does not install, so a run goes on without it."""
    if "onednn" in options.peers:
        try:
            print(f"oneDNN {onednn.version()} takes part.", file=sys.stderr)
        except OSError as error:
            print(f"oneDNN is left out: {error}", file=sys.stderr)
            return replace(options, peers=tuple(p for p in options.peers if p != "onednn"))
    return options


def _peers(text: str) -> tuple[str, ...]:
    peers = () if text == "none" else tuple(text.split(","))
    if not set(peers) <= set(PEERS):
        raise argparse.ArgumentTypeError(f"{text!r} is not none or some of {','.join(PEERS)}")
    return peers


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


if __name__ == "__main__":
    main()
