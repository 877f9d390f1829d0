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
HEADER_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, in so many bytes. The tensors follow that."""


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a safetensors file: its name there, where its bytes start, its shape and its type."""

    key: str
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def meta(self) -> Tensor:
        """Return a meta tensor of this shape and type."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self, rows: slice = ALL) -> Tensor:
        """Read consecutive rows, as a tensor [rows, *shape[1:]]. A scalar is read as it is.

        This reads the file plainly: a memory map would be slow on a shared disk, and swell the process.
        """
        row_count = self.shape[0] if self.shape else 1
        start, stop, _ = rows.indices(row_count)
        row_bytes = prod(self.shape[1:]) * self.dtype.itemsize

        data = torch.empty((stop - start) * row_bytes, dtype=torch.uint8)
        try:
            with self.file.open("rb") as file:
                file.seek(self.offset + start * row_bytes)
                if file.readinto(data.numpy().data) < len(data):
                    raise OSError("the file is cut short")
        except OSError as error:
            raise RunError(f"Cannot read {self.file} ({first_line(error)}). Download it again.") from error

        shape = (stop - start, *self.shape[1:]) if self.shape else ()
        return data.view(self.dtype).view(shape)


def list_tensors(file: Path) -> list[StoredTensor]:
    """List the tensors of a file. We parse its header ourselves, since safetensors does not give offsets."""
    with safe_open(file, "numpy"):  # It refuses a file that is damaged or cut short.
        pass

    with file.open("rb") as opened:
        header_length = int.from_bytes(opened.read(HEADER_LENGTH_BYTES), "little")
        header = json.loads(opened.read(header_length))
    header.pop("__metadata__", None)

    data_start = HEADER_LENGTH_BYTES + header_length
    tensors = []
    for key, entry in header.items():
        offset = data_start + entry["data_offsets"][0]
        dtype = str_to_torch_dtype[entry["dtype"]]
        tensors.append(StoredTensor(key, file, offset, tuple(entry["shape"]), dtype))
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
        stacks_sources_as_rows = type(first) is MergeModulelist and first.dim == 0
        return stacks_sources_as_rows and all(_keeps_rows_apart(operation) for operation in others)

    def run(self, model: Any, chosen: slice = ALL, *, meta: bool = False) -> dict[str, Tensor]:
        """Apply the rule to the chosen tensors of each pattern, and return the weights that it makes by name.

        With `meta`, nothing is read, and the weights have only their names and shapes.
        """
        converter: Any = deepcopy(self.converter)  # It collects its inputs in itself.
        for pattern, sources in self.sources.items():
            for source in sources[chosen]:
                tensor = source.meta() if meta else source.read()
                converter.add_tensor(self.first_target, source.key, pattern, tensor)

        made = converter.convert(self.first_target, model=model, config=model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def _keeps_rows_apart(operation: Any) -> bool:
    """Tell whether one step of a conversion is sure to leave the first dimension alone."""
    if type(operation) is Concatenate:
        return operation.dim > 0
    if type(operation) is Transpose:
        # With `check_dims`, it decides by the shape of the whole weight, which a few rows do not have.
        return min(operation.dim0, operation.dim1) > 0 and not operation.check_dims
    return False


class StoredWeights:
    """A checkpoint's tensors, under the names that they have in a model.

    Args:
        model: The model, whose own weights may be on the meta device.
        files: The checkpoint's safetensors files.
        rules: transformers' renamings and conversions for this model.
    """

    def __init__(self, model: Any, files: list[Path], rules: list[Any]) -> None:
        self._model = model
        self.tensors: list[StoredTensor] = []
        for file in files:
            self.tensors += list_tensors(file)
        self._sources = self._match_to_model(rules)

    def _match_to_model(self, rules: list[Any]) -> dict[str, StoredTensor | _Conversion]:
        """Find, for each of the model's weights, the stored tensor that it is or the rule that makes it."""
        rules = deepcopy(rules)  # Some remember what they have matched.
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {}
        for converter in converters:
            by_pattern |= dict.fromkeys(converter.source_patterns, converter)

        wanted = self._model.state_dict()
        prefix = self._model.base_model_prefix
        sources: dict[str, StoredTensor | _Conversion] = {}
        conversions: dict[str, _Conversion] = {}

        # In this order expert 2 comes before expert 10.
        for tensor in sorted(self.tensors, key=lambda tensor: dot_natural_key(tensor.key)):
            name, pattern = rename_source_key(tensor.key, renamings, converters, prefix, wanted)
            if name not in wanted and tensor.key in wanted:  # It was saved under its new name already.
                name, pattern = rename_source_key(tensor.key, [], [], prefix, wanted)
            if name not in wanted:
                continue

            if pattern is None:
                sources.setdefault(name, tensor)
            else:
                conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name))
                conversion.sources[pattern].append(tensor)

        # A rule may make several weights. A run on the meta device gives their names.
        for conversion in conversions.values():
            for name in conversion.run(self._model, meta=True):
                sources[name] = conversion
        return sources

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, rows: slice = ALL) -> Tensor:
        """Return consecutive rows of a weight, [rows, ...], in the type in which it is stored."""
        source = self._sources[name]
        if isinstance(source, StoredTensor):
            return source.read(rows)

        # An empty slice would leave the rule nothing to stack.
        if source.makes_a_row_of_each_source and (rows == ALL or rows.start < rows.stop):
            return source.run(self._model, rows)[name]

        # Any other rule may mix rows, so this one weight is made whole. The copy lets the rest of it go.
        whole = source.run(self._model)[name]
        return whole[rows].clone(memory_format=torch.contiguous_format)
