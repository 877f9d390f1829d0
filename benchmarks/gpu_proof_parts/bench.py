"""What a part works with: the sizes of the proof, a folder for its files, and a way to record figures."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.errors import RunError
from rlvr.utils.files import read_json, write_text

GIB = 2**30


@dataclass(frozen=True)
class Size:
    """All that differs between the proof on a GPU and its small form."""

    device: str
    precision: str
    shape: dict[str, int]
    """The keys of a Qwen3 config.json."""
    length: int
    """The tokens in a row of the trainer's benchmarks."""
    lr: float
    """Of the runs that learn."""
    compile: bool
    """Whether the trainer is timed with `train.compile` too."""


FULL = Size(
    device="cuda",
    precision="auto",
    shape={  # Qwen3-0.6B
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    length=16_384,
    lr=1e-4,
    compile=True,
)
SMALL = Size(
    device="cpu",
    precision="fp32",
    shape={
        "vocab_size": 2048,
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
    },
    length=512,
    lr=1e-2,
    compile=False,
)
SIZES = {"gpu": FULL, "small": SMALL}


class SkippedError(Exception):
    """The part does not apply to this machine."""


def require(condition: object, complaint: str) -> None:
    """Fail the part unless the condition holds."""
    if not condition:
        raise RunError(complaint)


@dataclass(frozen=True)
class Bench:
    """One part's view of the proof."""

    part: str
    size: Size
    folder: Path
    """Shared by all the parts, and deleted at the end."""

    def record(self, **figures: Any) -> None:
        """Add figures to the part's results at once, so that they survive a crash or a time-out."""
        merged = self.figures_of(self.part) | figures
        write_text(self.folder / f"{self.part}.figures.json", json.dumps(merged), durable=False)

    def figures_of(self, part: str) -> dict[str, Any]:
        """Return what a part has recorded so far."""
        return read_json(self.folder / f"{part}.figures.json")
