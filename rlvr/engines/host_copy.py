"""Bring a version of the weights to where all of a server's workers can map it, checked once for them all.

SGLang cannot apply differences. So its server keeps one copy of the model in shared memory, applies them
there, and lends that to its workers as the trainer lends its own. Nothing here imports SGLang.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from rlvr.engines.receiving import (
    FROM_BOTH,
    FROM_DIFFERENCES,
    FROM_FULL_VERSION,
    FROM_MEMORY,
    Report,
    Update,
    read_plain_folder,
    verify_differences,
)
from rlvr.training.weight_sync.manifest import MANIFEST_FILE, WEIGHTS_FILE, Manifest
from rlvr.training.weight_sync.reading import apply_difference, read_full_version, read_memory
from rlvr.training.weight_sync.shared_memory import SharedMemory

NONE_HASHED = slice(0)


class Checked(NamedTuple):
    """Where a version is that has been checked: in shared memory, or else in a folder."""

    version: int
    address: str | None
    folder: str

    def read(self) -> dict[str, Tensor]:
        """Map its tensors."""
        if self.address:
            return read_memory(self.address, self.version, NONE_HASHED)
        return read_plain_folder(Path(self.folder), Report())


class HostCopy:
    """Reaches each version from the cheapest source. It holds memory only while differences come."""

    def __init__(self) -> None:
        self._memory: SharedMemory | None = None
        self._tensors: dict[str, Tensor] = {}
        self._manifest = Manifest(-1, [])
        """The layout and the version of the copy. The checksums are still those of the full version."""

    def reach(self, update: Update) -> tuple[Checked, Report]:
        """Check a version against the trainer's checksums. Return where it is, and how it got there."""
        if update.address:
            read_memory(update.address, update.version)
            return Checked(update.version, update.address, update.folder), Report(FROM_MEMORY)

        if self._memory and update.leads_on_from(self._manifest.version):
            report = Report(FROM_DIFFERENCES)
        else:
            self.forget()
            report = self._read_folder(update)
        if not self._memory:
            return Checked(update.version, None, update.folder), report

        differences = update.differences_after(self._manifest.version)
        verify_differences(differences, report)
        for difference in differences:
            apply_difference(self._tensors, difference.path)
            self._manifest = replace(self._manifest, version=difference.version)
        self._memory.description = self._manifest.dumps()
        return Checked(update.version, self._memory.address, update.folder), report

    def forget(self) -> None:
        """Free the copy. A new driver's differences must never be applied to the last driver's weights."""
        if self._memory:
            self._memory.close()
        self._memory = None
        self._tensors = {}

    def _read_folder(self, update: Update) -> Report:
        """Check a full version, and copy it into shared memory if it has or will have differences."""
        folder = Path(update.folder)
        report = Report(FROM_FULL_VERSION)
        if update.full_version is None:  # The trainer did not write it, so it has no checksums.
            read_plain_folder(folder, report)
            return report

        file = folder / WEIGHTS_FILE
        report.bytes_read = file.stat().st_size
        tensors = read_full_version(file, update.full_version)
        is_behind = update.full_version < update.version
        if is_behind:
            report.source = FROM_BOTH
        if is_behind or update.differences_follow:
            self._copy(tensors, Manifest.loads((folder / MANIFEST_FILE).read_bytes()))
        return report

    def _copy(self, tensors: dict[str, Tensor], manifest: Manifest) -> None:
        """Copy tensors into new shared memory, laid out as in the trainer's."""
        size = max(entry.offset + tensors[entry.name].nbytes for entry in manifest.entries)
        self._memory = SharedMemory(size)
        self._manifest = manifest
        for entry in manifest.entries:
            self._tensors[entry.name] = entry.view(self._memory.buffer).copy_(tensors[entry.name])
