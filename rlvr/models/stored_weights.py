"""Read some rows of a model's weight from its safetensors files, and no other bytes.

transformers renames many checkpoints on load, and rearranges some: experts are stored one by one, and
held stacked. Its own rules are applied here, so the rows are those that `from_pretrained` would give.
"""

import json
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import str_to_torch_dtype

from rlvr.errors import RunError, first_line

ALL = slice(None)


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor is in a file."""

    key: str
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def meta(self) -> Tensor:
        """Return a tensor with the shape and the type, and without values."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self, rows: slice = ALL) -> Tensor:
        """Read consecutive rows. A memory map would be slow on a shared disk, and swell the process."""
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        data = torch.empty((stop - start) * row_bytes, dtype=torch.uint8)
        try:
            with self.file.open("rb") as file:
                file.seek(self.offset + start * row_bytes)
                if file.readinto(data.numpy().data) < len(data):
                    raise OSError("the file is cut short")
        except OSError as error:
            raise RunError(f"Cannot read {self.file} ({first_line(error)}). Download it again.") from error
        return data.view(self.dtype).view((stop - start, *self.shape[1:]) if self.shape else ())


def list_tensors(file: Path) -> list[StoredTensor]:
    """Read a file's header: its length in 8 bytes, and then JSON. safetensors does not give the offsets."""
    with safe_open(file, "numpy"):  # It refuses a file that is damaged or cut short.
        pass
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(length))
    header.pop("__metadata__", None)
    tensors = []
    for key, entry in header.items():
        offset = 8 + length + entry["data_offsets"][0]
        tensors.append(
            StoredTensor(key, file, offset, tuple(entry["shape"]), str_to_torch_dtype[entry["dtype"]])
        )
    return tensors


@dataclass
class _Conversion:
    """One of transformers' rules, with the stored tensors from which it makes one weight, or a few."""

    converter: WeightConverter
    first_target: str
    sources: dict[str, list[StoredTensor]] = field(default_factory=lambda: defaultdict(list))
    """The tensors that match each of the rule's patterns, such as every expert's `gate_proj`."""

    @property
    def makes_a_row_of_each_source(self) -> bool:
        """Whether row `i` of the result depends only on the `i`-th tensor of each pattern, as for experts."""
        first, *others = self.converter.operations
        if not (type(first) is MergeModulelist and first.dim == 0):
            return False
        return all(
            (type(other) is Concatenate and other.dim > 0)
            or (type(other) is Transpose and min(other.dim0, other.dim1) > 0 and not other.check_dims)
            for other in others
        )

    def run(self, model: Any, chosen: slice = ALL, *, meta: bool = False) -> dict[str, Tensor]:
        """Apply the rule to the chosen tensors of each pattern."""
        converter: Any = deepcopy(self.converter)  # It collects its inputs in itself.
        for pattern, sources in self.sources.items():
            for source in sources[chosen]:
                converter.add_tensor(
                    self.first_target, source.key, pattern, source.meta() if meta else source.read()
                )
        made = converter.convert(self.first_target, model=model, config=model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


class StoredWeights:
    """A checkpoint's tensors, under the names that they have in a model."""

    def __init__(self, model: Any, files: list[Path], rules: list[Any]) -> None:
        self._model = model
        self.tensors = [tensor for file in files for tensor in list_tensors(file)]
        self._sources: dict[str, StoredTensor | _Conversion] = {}

        rules = deepcopy(rules)  # Some remember what they have matched.
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        wanted = model.state_dict()
        conversions: dict[str, _Conversion] = {}
        # In this order expert 2 comes before expert 10.
        for tensor in sorted(self.tensors, key=lambda tensor: dot_natural_key(tensor.key)):
            name, pattern = rename_source_key(
                tensor.key, renamings, converters, model.base_model_prefix, wanted
            )
            if name not in wanted and tensor.key in wanted:  # It was saved under its new name already.
                name, pattern = rename_source_key(tensor.key, [], [], model.base_model_prefix, wanted)
            if name not in wanted:
                continue
            if pattern is None:
                self._sources.setdefault(name, tensor)
            else:
                conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name))
                conversion.sources[pattern].append(tensor)
        for conversion in conversions.values():
            self._sources |= dict.fromkeys(conversion.run(model, meta=True), conversion)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, rows: slice = ALL) -> Tensor:
        """Return consecutive rows of a weight, in the type in which it is stored."""
        source = self._sources[name]
        if isinstance(source, StoredTensor):
            return source.read(rows)
        if source.makes_a_row_of_each_source and (rows == ALL or rows.start < rows.stop):
            return source.run(self._model, rows)[name]
        # Any other rule may mix rows, so this one weight is made whole. The copy lets the rest of it go.
        return source.run(self._model)[name][rows].clone(memory_format=torch.contiguous_format)
