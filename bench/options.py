"""What the command line chooses for a suite."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

PEER_NAMES = {
    "eager": "PyTorch eager",
    "compile": "torch.compile",
    "ort": "ONNX Runtime",
    "openvino": "OpenVINO",
    "onednn": "oneDNN",
    "numpy": "NumPy",
    "scipy": "SciPy",
}
PEERS = tuple(PEER_NAMES)


@dataclass(frozen=True)
class Options:
    """The settings of one run. The thread count is applied before a suite starts."""

    threads: int
    rounds: int = 5
    peers: tuple[str, ...] = PEERS
    filters: tuple[str, ...] = ()
    backward: bool = True
    results: Path = Path("build/bench")
    charts: Path = Path("docs")

    def selects(self, name: str) -> bool:
        """Whether `name` contains every word of some filter, whatever the case."""
        return not self.filters or any(
            all(word in name.lower() for word in words.lower().split()) for words in self.filters
        )
