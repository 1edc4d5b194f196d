"""Masks and fused steps against the same computation elsewhere, and the int8 batch norm."""

from __future__ import annotations

from dataclasses import replace

from bench.case import Case
from bench.options import PEER_NAMES, Options
from bench.progress import track
from bench.race import race
from bench.report import Column, Report, Table, Target, worst
from bench.rows import FORWARD_COLUMNS, both_layouts, mean_of, notes, tables

PEERS = ("eager", "compile", "numpy", "scipy")
CASES = [
    *both_layouts(Case("batch", (32, 256, 500), masked=True)),
    *both_layouts(Case("instance", (2, 16, 64, 64, 64), masked=True)),
    Case("group", (8, 512, 1000), masked=True),
    Case("mvn", (64, 80, 800), masked=True),
    *both_layouts(Case("group", (2, 320, 64, 64), activation="silu")),
    Case("group", (2, 320, 64, 64), "bfloat16", channels_last=True, activation="silu"),
    *both_layouts(Case("instance", (1, 32, 64, 64, 64), activation="leaky_relu")),
    *both_layouts(Case("batch", (32, 64, 56, 56), activation="relu")),
    Case("layer", (4096, 768), activation="gelu"),
    Case("layer", (4096, 768), activation="gelu_tanh"),
    *both_layouts(Case("group", (4, 320, 64, 64), per_sample=True)),
    Case("instance", (4, 512, 32, 32), per_sample=True),
    Case("layer", (4096, 768), residual=True),
    Case("rms", (1024, 4096), residual=True),
    Case("rms", (1024, 4096), "bfloat16", residual=True),
    Case("mvn", (1, 3, 1080, 1920), "uint8", channels_last=True),
    Case("mvn", (1, 1, 128, 256, 256), "int16"),
    Case("mvn", (1, 4, 1024, 1024), "uint16"),
    *both_layouts(Case("inference", (8, 256, 56, 56), "int8")),
    *both_layouts(Case("inference", (32, 2048, 7, 7), "int8")),
    *both_layouts(Case("inference", (32, 64, 112, 112), "uint8")),
]
LEAD_COLUMNS = [
    Column("name", "row"),
    *(Column(f"{peer}_lead", f"over {PEER_NAMES[peer]}") for peer in PEERS),
    Column("over_plain", "time over plain"),
]
NOTE = (
    "The plain call is fastnorm's, on the same input, without the mask or the fused step. "
    "Integer rows write float32, and their copy is of the integers."
)


def run(options: Options) -> Report:
    cases = [case for case in CASES if options.selects(case.name)]
    rows, int8_rows = [], []
    for case in track("fusions", cases, lambda case: case.name):
        if case.is_quantized:
            int8_rows.append(race(case, options, ["eager"], into=False))
            continue
        plain = replace(case, masked=False, activation=None, per_sample=False, residual=False)
        rows.append(race(case, options, PEERS, plain=plain if plain != case else None))

    masked = [row for row in rows if row["name"].startswith("masked")]
    targets = [
        Target("lead over eager, geometric mean", mean_of(rows, "eager_lead"), at_least=2.5),
        Target("lead over compiled, geometric mean", mean_of(rows, "compile_lead"), at_least=1.5),
        worst("integer z-score, lead over NumPy", rows, "numpy_lead", at_least=8),
        worst("masked over unmasked", masked, "over_plain", at_most=1.4),
        worst("int8 batch norm, lead over PyTorch", int8_rows, "lead", at_least=1),
    ]
    forward, steps = tables(rows)
    leads = Table("Forward, fastnorm's lead", LEAD_COLUMNS, rows, forward.footer)
    int8 = Table("Quantized batch norm, in copies", FORWARD_COLUMNS, int8_rows)
    return Report("fusions", [forward, leads, steps, int8], targets, [*notes(rows), NOTE])
