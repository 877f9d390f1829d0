"""Descriptions of where a server finds one version of the weights. They hold no tensors.

A description is enough for a server in any state to reach that version, whether it has just started, is one
step behind, or has missed many steps.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.errors import TransientError
from rlvr.training.weight_sync.manifest import ADAPTER_FILE, MANIFEST_FILE, WEIGHTS_FILE

REFUSAL = "[weights refused]"
"""A server puts this on both sides of its reason, which reaches the driver inside a longer message."""


class WrongWeightsError(TransientError):
    """A server found a tensor missing or wrong. Another server would find the same, so the attempt ends."""


@dataclass(frozen=True)
class Difference:
    """A file of the values that changed in one step. It turns version `version - 1` into `version`."""

    version: int
    path: Path
    checksum: str


@dataclass(frozen=True)
class Weights:
    """Where one version of the weights is.

    That is a model's or an adapter's folder, a full version with the differences after it, or a copy in the
    trainer's shared memory.
    """

    path: Path
    """The folder. For weights in memory, it has only the model's or the adapter's config."""
    version: int
    lora_rank: int = 0
    """The adapter's rank, or 0 for a whole model."""
    frozen: bool = False
    """Whether they never change, as a judge's, so that a server needs them again after a sleep."""
    blank: Path | None = None
    """A folder with only the model's config. A server starts from it with dummy weights, then loads these."""
    addresses: tuple[str, ...] = ()
    """For each node of the trainer, the address of the shared memory that holds them."""
    full_version: int | None = None
    """The version in `path`, if the trainer wrote it with a manifest of checksums."""
    differences: tuple[Difference, ...] = ()
    """Consecutive, up to `version`. The first may be `full_version`'s own, for servers just behind it."""
    differences_follow: bool = False
    """Whether the next version is likely to be a difference, for which a server keeps a copy on its host."""

    @property
    def tensor_file(self) -> Path:
        """The file of the full version, if the trainer wrote one."""
        return self.path / (ADAPTER_FILE if self.lora_rank else WEIGHTS_FILE)

    @property
    def kept_in_sleep(self) -> bool:
        """Whether a server needs its model again after a sleep: a frozen one, or an adapter's base."""
        return self.frozen or bool(self.lora_rank)

    @property
    def from_trainer(self) -> bool:
        """Whether they come with checksums, which only an update checks: a server's own start does not."""
        return bool(self.addresses) or self.full_version is not None

    @property
    def files(self) -> set[Path]:
        """The folder and the files that a server may read in order to load them."""
        files = {self.path}
        files.update(difference.path for difference in self.differences)
        if self.full_version is not None:
            files.add(self.tensor_file)
            files.add(self.path / MANIFEST_FILE)
        return files

    def missing_files(self) -> list[Path]:
        """Return those of `files` that are not on the disk."""
        return [path for path in self.files if not path.exists()]

    def update_info(self, node: int) -> dict[str, Any]:
        """Describe them to a server on a node of the trainer, as the fields of `receiving.Update`."""
        differences = [
            [difference.version, str(difference.path), difference.checksum] for difference in self.differences
        ]
        return {
            "version": self.version,
            "folder": str(self.path),
            "address": self.addresses[node] if self.addresses else None,
            "full_version": self.full_version,
            "differences": differences,
            "differences_follow": self.differences_follow,
        }

    @classmethod
    def in_folder(cls, folder: Path, version: int) -> "Weights":
        """Describe the folder of a model or of an adapter, as transformers or peft saves it."""
        # Check here, since a server that is sent to a missing path does not survive it.
        if not any(folder.glob("*.safetensors")):
            raise deleted_weights_error(folder)

        lora_rank = 0
        adapter_config = folder / "adapter_config.json"
        if adapter_config.exists():
            lora_rank = json.loads(adapter_config.read_text())["r"]
        return cls(folder, version, lora_rank)


def deleted_weights_error(path: Path) -> WrongWeightsError:
    """Return the error for published weights that have been deleted."""
    return WrongWeightsError(f"The weights in {path} are gone. Run the same command again to resume.")
