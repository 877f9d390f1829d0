"""Read a version of the weights, and check it against the trainer's checksums. A server's workers do this."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from rlvr.training.weight_sync.manifest import (
    MANIFEST_FILE,
    Entry,
    Manifest,
    checksum,
    dtype_name,
    file_checksum,
    in_threads,
)
from rlvr.training.weight_sync.shared_memory import borrow

ALL = slice(None)


class MismatchError(Exception):
    """The weights are not what the trainer published, or do not fill the model."""


def read_memory(address: str, version: int, hashed: slice = ALL) -> dict[str, Tensor]:
    """Map the trainer's staged copy. The tensors change when the trainer stages its next version.

    Args:
        address: Where the trainer lends its memory on this node.
        version: The version that must be there.
        hashed: Which tensors to hash. Workers that read the same memory can share that work.
    """
    try:
        buffer, description = borrow(address)
    except OSError as error:
        raise OSError(
            f"cannot reach the trainer's memory ({error}). If the trainer still runs, as another user "
            "or in another network namespace, set weight_sync=disk under rollout.vllm or rollout.sglang"
        ) from error
    manifest = Manifest.loads(description)
    tensors = {entry.name: entry.view(buffer) for entry in manifest.entries}
    _verify(tensors, manifest, version, hashed)
    return tensors


def read_full_version(file: Path, version: int, hashed: slice = ALL) -> dict[str, Tensor]:
    """Map a file of tensors that has a manifest beside it. Changes to the tensors do not reach the file."""
    tensors = load_file(file)
    manifest = Manifest.loads(file.with_name(MANIFEST_FILE).read_bytes())
    _verify(tensors, manifest, version, hashed)
    return tensors


def verify_difference(path: Path, expected_checksum: str) -> None:
    """Check a difference's file. It is then in this node's page cache, so applying it reads no more."""
    if file_checksum(path) != expected_checksum:
        raise MismatchError(f"{path.name} is not what the trainer wrote")


def apply_difference(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Apply a difference's file to tensors in place, for the models that `sparse_disk` cannot serve."""
    with safe_open(path, "pt") as file:
        patches = json.loads(file.metadata()["patches"])
        # A group is the patches of one type, whose indices and values are each joined into one tensor.
        for group in {patch["group"] for patch in patches}:
            members = [patch for patch in patches if patch["group"] == group]
            counts = [patch["count"] for patch in members]
            indices = file.get_tensor(f"{group}.indices").split(counts)
            values = file.get_tensor(f"{group}.values").split(counts)
            for patch, patch_indices, patch_values in zip(members, indices, values, strict=True):
                tensors[patch["name"]].view(-1)[patch_indices] = patch_values


def _verify(tensors: Mapping[str, Tensor], manifest: Manifest, version: int, hashed: slice) -> None:
    """Check the version, the names of all tensors, and the contents of those that are to be hashed."""
    if manifest.version != version:
        raise MismatchError(f"it found version {manifest.version} in place of {version}")
    unmatched = tensors.keys() ^ {entry.name for entry in manifest.entries}
    if unmatched:
        name = min(unmatched)
        problem = "unexpected" if name in tensors else "missing"
        raise MismatchError(f"{name} is {problem}")

    def check(entry: Entry) -> None:
        tensor = tensors[entry.name]
        found = (dtype_name(tensor.dtype), list(tensor.shape), checksum(tensor))
        if found != (entry.dtype, entry.shape, entry.checksum):
            raise MismatchError(f"{entry.name} is not what the trainer published")

    in_threads(check, manifest.entries[hashed])
