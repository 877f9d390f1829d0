"""What a server of any engine does with a version of the weights. This runs in the server's environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from rlvr.engines.weights import REFUSAL, Difference
from rlvr.errors import first_line
from rlvr.models.hardware import is_out_of_memory
from rlvr.training.weight_sync.manifest import ADAPTER_FILE
from rlvr.training.weight_sync.reading import (
    ALL,
    MismatchError,
    read_full_version,
    read_memory,
    verify_difference,
)

# Where a version came from, in the words of the run's log.
FROM_MEMORY = "the trainer's memory"
FROM_FULL_VERSION = "a full version"
FROM_DIFFERENCES = "differences"
FROM_BOTH = "a full version and differences"

ADAPTER_CONFIG = "adapter_config.json"
QUOTED_CHARACTERS = 300
"""How much of one of an engine's own errors a refusal quotes."""


@dataclass
class Update:
    """What a server is told of the version to load. `rlvr.engines.weights.Weights` explains the fields."""

    version: int
    folder: str
    address: str | None
    full_version: int | None
    differences: list[tuple[int, str, str]]
    """The fields of each `Difference`, as they come through JSON."""
    differences_follow: bool

    @property
    def from_trainer(self) -> bool:
        """Whether the version comes with the trainer's checksums."""
        return self.address is not None or self.full_version is not None

    def differences_after(self, known_version: int) -> list[Difference]:
        """Return the differences on offer that lead to later versions than this one, in order."""
        return [
            Difference(version, Path(path), checksum)
            for version, path, checksum in self.differences
            if version > known_version
        ]

    def leads_on_from(self, known_version: int) -> bool:
        """Tell whether the differences on offer start right after this version."""
        differences = self.differences_after(known_version)
        return bool(differences) and differences[0].version == known_version + 1


@dataclass
class Report:
    """How the last update went, for the run's log."""

    source: str = ""
    bytes_read: int = 0
    """The bytes that were read from the disk."""
    warning: str = ""
    """It completes a sentence that starts with the server's name."""


def read_plain_folder(folder: Path, report: Report) -> dict[str, Tensor]:
    """Return the tensors of a model folder that has no manifest, and count them as read."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        report.bytes_read += file.stat().st_size
        tensors |= load_file(file)
    return tensors


def verify_differences(differences: list[Difference], report: Report) -> None:
    """Check each file against the trainer's checksum, and count it as read."""
    for difference in differences:
        report.bytes_read += difference.path.stat().st_size
        verify_difference(difference.path, difference.checksum)


def read_adapter(update: Update, hashed: slice = ALL) -> tuple[dict[str, Tensor], Report]:
    """Map and check the trainer's LoRA adapter. `hashed` says which of its tensors to hash."""
    if update.address:
        return read_memory(update.address, update.version, hashed), Report(FROM_MEMORY)
    file = Path(update.folder, ADAPTER_FILE)
    report = Report(FROM_FULL_VERSION, bytes_read=file.stat().st_size)
    return read_full_version(file, update.version, hashed), report


def is_the_machines_fault(error: Exception) -> bool:
    """Tell whether another server might do better with the same weights."""
    return isinstance(error, OSError | torch.AcceleratorError) or is_out_of_memory(error)


@contextmanager
def marking_refusals() -> Iterator[None]:
    """Mark the errors that are the weights' fault: they stop the run. Any other gets the server replaced.

    The mark is in the message, since only an error's text reaches the driver.
    """
    try:
        yield
    except Exception as error:
        if is_the_machines_fault(error):
            raise
        reason = str(error) if isinstance(error, MismatchError) else first_line(error)[:QUOTED_CHARACTERS]
        raise RuntimeError(f"{REFUSAL}{reason}{REFUSAL}") from error
