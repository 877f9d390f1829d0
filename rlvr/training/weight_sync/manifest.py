"""The list of a version's tensors, against which a server checks what it has read."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor

T = TypeVar("T")
R = TypeVar("R")

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
MAX_THREADS = 8
"""More would only wait for the memory bus."""


@dataclass(frozen=True)
class Entry:
    """One tensor, under the name that it has in a checkpoint."""

    name: str
    dtype: str
    shape: list[int]
    offset: int
    """Where it starts in the trainer's buffer, in bytes."""
    checksum: str = ""

    def view(self, buffer: Any) -> Tensor:
        """Return the tensor in a buffer, without a copy."""
        dtype = getattr(torch, self.dtype)
        count = math.prod(self.shape)
        if not count:  # torch.frombuffer refuses these.
            return torch.empty(self.shape, dtype=dtype)
        return torch.frombuffer(buffer, dtype=dtype, count=count, offset=self.offset).view(self.shape)


@dataclass(frozen=True)
class Manifest:
    """All the tensors of one version of the weights."""

    version: int
    entries: list[Entry]

    def dumps(self) -> bytes:
        """Encode the manifest as JSON."""
        entries = [vars(entry) for entry in self.entries]
        return json.dumps({"version": self.version, "entries": entries}).encode()

    @classmethod
    def loads(cls, data: bytes) -> "Manifest":
        """Decode the result of `dumps`."""
        fields = json.loads(data)
        return cls(fields["version"], [Entry(**entry) for entry in fields["entries"]])


def dtype_name(dtype: torch.dtype) -> str:
    """Return a type's name in torch, such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")


def checksum(tensor: Tensor) -> str:
    """Hash the bytes of a contiguous tensor on the host."""
    as_bytes = tensor.view(-1).view(torch.uint8)  # numpy has no bf16.
    return xxhash.xxh3_64_hexdigest(as_bytes.numpy().data)


def file_checksum(path: Path) -> str:
    """Hash a file."""
    algorithm: Any = xxhash.xxh3_64
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map a function that releases the GIL, as xxhash and numpy do, over several cores."""
    with ThreadPoolExecutor(min(_usable_cores(), MAX_THREADS)) as threads:
        return list(threads.map(function, items))


def _usable_cores() -> int:
    """Count the cores that this process may use. In a SLURM job, those are fewer than the node's."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
