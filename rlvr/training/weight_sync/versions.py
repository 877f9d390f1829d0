"""Write versions of the weights to the run directory: mostly as differences, and now and then in full.

At RL's learning rates, few bf16 values change in a step. A difference holds the positions and the new bits
of those, in the format of vLLM's `sparse_disk` engine. Version N's difference applies to version N - 1.
"""

import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from rlvr.training.weight_sync.manifest import MANIFEST_FILE, file_checksum, in_threads
from rlvr.training.weight_sync.staging import StagedWeights
from rlvr.utils.files import atomic_folder

MAX_DIFFERENCE_SHARE = 0.5
"""Of a full version's bytes. A larger difference is not worth the work of scattering it."""
MAX_CHAIN = 100
"""The most differences that a new server has to apply."""
INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The integer type of each size in bytes."""


@dataclass(frozen=True)
class Written:
    """What a version has put on the disk: a full folder, a difference, or both."""

    model_bytes: int
    """The size of a full version's tensors, whether or not one was written."""
    folder: Path | None = None
    """The full version."""
    difference: Path | None = None
    """The file that turns the version before into this one."""
    difference_bytes: int = 0
    difference_checksum: str = ""
    dense: bool = False
    """Whether too many values have changed for a difference, as they mostly do in fp32."""


@dataclass(frozen=True)
class _Change:
    """The values of one tensor that have changed."""

    name: str
    indices: Tensor  # [changed], ascending, into the flattened tensor
    values: Tensor  # [changed]


class VersionWriter:
    """Writes each staged version to the disk.

    Args:
        staged: The trainer's copy of the weights in host memory.
        folder: Where the versions go.
        differences: Whether to write differences. That takes a second copy, of the version before.
    """

    def __init__(self, staged: StagedWeights, folder: Path, *, differences: bool) -> None:
        self._staged = staged
        self._folder = folder
        self._differences = differences
        self._model_bytes = sum(tensor.nbytes for tensor in staged.tensors.values())
        # Positions are 32 bits wide unless some tensor is too large for that.
        large = any(tensor.numel() > 2**31 for tensor in staged.tensors.values())
        self._index_type = torch.int64 if large else torch.int32
        self._previous: dict[str, np.ndarray] = {}
        self._previous_version: int | None = None
        self._chain: list[int] = []
        """The sizes of the differences since the last full version."""

    def write(self) -> Written:
        """Write the staged version, which must not change meanwhile."""
        version = self._staged.manifest.version
        follows_previous = self._previous_version == version - 1
        self._previous_version = version
        if not self._differences:
            return Written(self._model_bytes, self._write_full(version))
        if not follows_previous:
            self._previous = {name: _bits(tensor).copy() for name, tensor in self._staged.tensors.items()}
            return Written(self._model_bytes, self._write_full(version))

        changes = self._find_changes()
        if changes is None:
            return Written(self._model_bytes, self._write_full(version), dense=True)
        path = self._write_difference(version, changes)
        size = path.stat().st_size
        self._chain.append(size)

        # A new server reads the last full version and all differences since, so keep that under two models.
        # A server that is up to date reads only the difference, even if there is a full version too.
        too_long = sum(self._chain) > self._model_bytes or len(self._chain) >= MAX_CHAIN
        folder = self._write_full(version) if too_long else None
        return Written(
            self._model_bytes,
            folder,
            difference=path,
            difference_bytes=size,
            difference_checksum=file_checksum(path),
        )

    def _find_changes(self) -> list[_Change] | None:
        """Update the copy of the version before. Return what has changed, or None if too much has."""
        bytes_left = MAX_DIFFERENCE_SHARE * self._model_bytes
        lock = threading.Lock()

        def compare(name: str) -> _Change | None:
            nonlocal bytes_left
            tensor = self._staged.tensors[name]
            new = _bits(tensor)
            old = self._previous[name]

            # Once the difference is too large, the remaining tensors are only copied, which is faster.
            if bytes_left < 0:
                old[:] = new
                return None

            differs = new != old
            cost = np.count_nonzero(differs) * (self._index_type.itemsize + tensor.itemsize)
            with lock:
                bytes_left -= cost
            if bytes_left < 0:
                old[:] = new
                return None

            indices = np.flatnonzero(differs)
            if len(indices) == 0:
                return None
            values = new[indices]
            old[indices] = values
            return _Change(
                name,
                indices=torch.from_numpy(indices).to(self._index_type),
                values=torch.from_numpy(values).view(tensor.dtype),
            )

        changes = in_threads(compare, self._staged.tensors)
        if bytes_left < 0:
            return None
        return [change for change in changes if change]

    def _write_difference(self, version: int, changes: list[_Change]) -> Path:
        """Write the changes, with those of one type joined into a tensor of positions and one of values."""
        by_type = defaultdict[torch.dtype, list[_Change]](list)
        for change in changes:
            by_type[change.values.dtype].append(change)
        tensors = {}
        patches = []
        for group, members in enumerate(by_type.values()):
            tensors[f"{group}.indices"] = torch.cat([change.indices for change in members])
            tensors[f"{group}.values"] = torch.cat([change.values for change in members])
            for change in members:
                shape = list(self._staged.tensors[change.name].shape)
                count = len(change.indices)
                patches.append({"name": change.name, "shape": shape, "group": group, "count": count})
        # No server hears of the file before it is whole, so it needs no temporary name.
        path = difference_file(self._folder, version)
        save_file(tensors, path, {"format": "sparse_disk/1", "patches": json.dumps(patches)})
        return path

    def _write_full(self, version: int) -> Path:
        """Write the folder of a model or an adapter, with its manifest."""
        path = self._folder / f"v{version}"
        with atomic_folder(path, durable=False) as partial:
            save_file(self._staged.tensors, partial / self._staged.file_name, {"format": "pt"})
            (partial / MANIFEST_FILE).write_bytes(self._staged.manifest.dumps())
            self._staged.save_config(partial)
        self._chain = []
        return path


def difference_file(folder: Path, version: int) -> Path:
    """Name a version's difference as `sparse_disk` does."""
    return folder / f"patch-{version:012d}.safetensors"


def _bits(tensor: Tensor) -> np.ndarray:
    """View a tensor as flat integers. As floats, 0.0 would equal -0.0, and NaN would differ from itself."""
    return tensor.view(-1).view(INTEGER_TYPES[tensor.itemsize]).numpy()
