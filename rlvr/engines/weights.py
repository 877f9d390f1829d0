"""Where a server finds one version of the weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.errors import RunError
from rlvr.training.weight_sync.manifest import ADAPTER_FILE, MANIFEST_FILE, WEIGHTS_FILE

REFUSAL = "[weights refused]"
"""A server puts this on both sides of its reason, which reaches the driver inside vLLM's own message."""


class WrongWeightsError(RunError):
    """A server found a tensor missing or wrong. Another server would find the same, so the run stops."""


@dataclass(frozen=True)
class Difference:
    """The file that turns the version before into this one."""

    version: int
    path: Path
    checksum: str


@dataclass(frozen=True)
class Weights:
    """A model folder, an adapter, a full version with later differences, or a copy in shared memory."""

    path: Path
    """The folder. For weights in memory, it has only the model's or the adapter's config."""
    version: int
    lora_rank: int = 0
    frozen: bool = False
    """Whether they will be wanted again after a sleep."""
    blank: Path | None = None
    """A folder with only the model's config. A server starts from it empty, and then loads these."""
    addresses: tuple[str, ...] = ()
    """The shared memory that holds them, on each node."""
    full_version: int | None = None
    """The version in `path`, if the trainer wrote it with a manifest."""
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
    def files(self) -> set[Path]:
        """All that a server may read in order to load them."""
        files = {self.path, *(difference.path for difference in self.differences)}
        if self.full_version is not None:
            files |= {self.tensor_file, self.path / MANIFEST_FILE}
        return files

    @property
    def from_trainer(self) -> bool:
        """Whether they come with checksums, which only an update checks: vLLM's own start does not."""
        return bool(self.addresses) or self.full_version is not None

    def update_info(self, node: int) -> dict[str, Any]:
        """Describe them to a server on a node, as the fields of `vllm_worker.Update`."""
        return {
            "version": self.version,
            "folder": str(self.path),
            "address": self.addresses[node] if self.addresses else None,
            "full_version": self.full_version,
            "differences": [[each.version, str(each.path), each.checksum] for each in self.differences],
            "differences_follow": self.differences_follow,
        }

    @classmethod
    def in_folder(cls, folder: Path, version: int) -> "Weights":
        """Describe a model folder or an adapter. A missing path would kill a server."""
        if not any(folder.glob("*.safetensors")):
            raise gone(folder)
        adapter = folder / "adapter_config.json"
        return cls(folder, version, json.loads(adapter.read_text())["r"] if adapter.exists() else 0)


def gone(path: Path) -> WrongWeightsError:
    """Say that published weights have been deleted."""
    return WrongWeightsError(f"The weights in {path} are gone. Run the same command again to resume.")
