"""Draw the saved results of `rows`, `accuracy` and `series`."""

from __future__ import annotations

import json
import math
import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.options import PEER_NAMES, Options
from bench.report import Report, Row

# A palette that stays distinct without colour vision, with a marker for each library.
STYLES = {
    "fastnorm": {"label": "fastnorm", "color": "#0072B2", "marker": "o", "zorder": 4},
    "eager": {"label": PEER_NAMES["eager"], "color": "#D55E00", "marker": "s"},
    "compile": {"label": PEER_NAMES["compile"], "color": "#E69F00", "marker": "D"},
    "ort": {"label": PEER_NAMES["ort"], "color": "#009E73", "marker": "^"},
    "openvino": {"label": PEER_NAMES["openvino"], "color": "#CC79A7", "marker": "v"},
    "onednn": {"label": PEER_NAMES["onednn"], "color": "#000000", "marker": "x"},
}
GRID = "#E4E4E4"
LEGEND = {"loc": "outside lower center", "ncols": len(STYLES), "frameon": False}


def run(options: Options) -> Report:
    charts = [
        ("rows", "speed.png", _speed),
        ("accuracy", "accuracy.png", _accuracy),
        ("series", "rolling.png", _rolling),
    ]
    records = [_load(options.results, suite) for suite, _, _ in charts]
    options.charts.mkdir(parents=True, exist_ok=True)
    for (_, name, draw), record in zip(charts, records, strict=True):
        draw(record).savefig(options.charts / name, dpi=120)
    return Report("charts", [], notes=[f"Drew {options.charts / name}." for _, name, _ in charts])


def _load(folder: Path, suite: str) -> dict:
    path = folder / f"{suite}.json"
    if not path.exists():
        raise SystemExit(f"{path} is missing: run `python -m bench {suite}` first, without -k.")
    return json.loads(path.read_text(encoding="utf-8"))


def _speed(record: dict) -> Figure:
    rows = record["tables"][0]["rows"]
    figure = Figure(figsize=(9, 1.9 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for library, style in STYLES.items():
        key = f"{library}_copies"
        points = [(row[key], place) for place, row in enumerate(rows) if key in row]
        size = {"markersize": 8} if library == "fastnorm" else {"markersize": 5.5, "alpha": 0.9}
        if points:
            axes.plot(*zip(*points, strict=True), linestyle="none", **style, **size)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", labeltop=True)
    axes.set_xlabel("time, in copies of the input (further left is faster)")
    axes.set_yticks(range(len(rows)), map(_label, rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    _tidy(axes)

    leads = axes.secondary_yaxis("right")
    leads.set_yticks(
        range(len(rows)),
        [f"{row['lead']:.2f}×" if row["lead"] else "" for row in rows],
    )
    leads.set_ylabel("fastnorm's lead over the fastest other library")
    leads.tick_params(length=0)
    leads.spines["right"].set_visible(False)

    machine = f"{record['machine']['cpu']}, {record['settings']['threads']} threads"
    figure.suptitle(f"Forward time, float32 unless marked ({machine})", fontweight="bold")
    figure.legend(**LEGEND)
    return figure


def _accuracy(record: dict) -> Figure:
    cases: dict[str, list[Row]] = {}
    for row in record["tables"][0]["rows"]:
        cases.setdefault(row["name"], []).append(row)
    columns = min(3, len(cases))
    lines = math.ceil(len(cases) / columns)
    figure = Figure(figsize=(10, 1 + 2.8 * lines), layout="constrained")
    panels = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).flat
    # A result that is not finite is drawn in a band of its own, above every real error.
    band = 1e4
    for axes, rows in zip(panels, cases.values(), strict=False):
        for library, style in STYLES.items():
            if library in rows[0]:
                errors = [band if isinstance(row[library], str) else row[library] for row in rows]
                width = 2.5 if library == "fastnorm" else 1.2
                means = [row["mean"] for row in rows]
                axes.loglog(means, errors, **style, markersize=5, linewidth=width)
        axes.axhspan(band / 3, band * 3, color=GRID, zorder=0)
        ticks = {10.0**power: f"$10^{{{power}}}$" for power in range(-6, 3, 2)} | {band: "NaN, inf"}
        axes.set_yticks(list(ticks), ticks.values())
        axes.set_ylim(2e-8, band * 3)
        axes.minorticks_off()
        axes.set_title(textwrap.fill(_label(rows[0]), 36), fontsize=10)
        _tidy(axes)
    figure.suptitle("Error on float32 unit noise, by the mean of the data", fontweight="bold")
    figure.supylabel("largest error in outputs of order 1 (lower is better)", fontsize=10)
    for axes in figure.axes[-columns:]:
        axes.set_xlabel("mean of the data")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), **LEGEND)
    return figure


def _rolling(record: dict) -> Figure:
    rows = record["tables"][2]["rows"]
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, band = figure.subplots(), 1e5
    tools = [key for key in rows[0] if key != "amplitude"]
    for tool, style in zip(tools, STYLES.values(), strict=False):
        errors = [band if isinstance(row[tool], str) else row[tool] for row in rows]
        width = 2.5 if tool == "fastnorm" else 1.2
        amplitudes = [row["amplitude"] for row in rows]
        axes.loglog(amplitudes, errors, **style | {"label": tool}, markersize=5, linewidth=width)
    axes.axhspan(band / 5, band * 5, color=GRID, zorder=0)
    ticks = {10.0**power: f"$10^{{{power}}}$" for power in range(-15, 3, 3)} | {band: "NaN, inf"}
    axes.set_yticks(list(ticks), ticks.values())
    axes.invert_xaxis()
    axes.minorticks_off()
    axes.set_xlabel("amplitude of the signal, as it fades")
    axes.set_ylabel("largest error in z (lower is better)")
    _tidy(axes)
    figure.suptitle("Error of a rolling z-score: float64, window 100", fontweight="bold")
    figure.legend(**LEGEND)
    return figure


def _label(row: Row) -> str:
    return row["name"].removesuffix(" float32").replace("x", "×")


def _tidy(axes: Axes) -> None:
    axes.grid(color=GRID)
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
