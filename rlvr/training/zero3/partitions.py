"""Save and load ZeRO-3's flat partitions as parts of ordinary tensors in torch's distributed checkpoints.

FSDP2 gives a rank whole rows of a weight. ZeRO-3 gives it a range of the flattened weight, which may begin
and end inside a row. Such a range is a few boxes, and torch's format can describe any box:

    . . . 0 0    the end of a row
    1 1 1 1 1    whole rows
    1 1 1 1 1
    2 2 . . .    the start of a row

So both back ends write the same checkpoints, for any number of ranks, and neither copies its state to do so.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from rlvr.training.storage import split_into_boxes

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""The index of its first corner, and its sizes."""


class Partition(Tensor):
    """One rank's range of a flattened tensor, padded with zeros to the length that every rank has.

    The methods with double underscores are how torch's checkpoints ask a tensor for its parts.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # pyright: ignore[reportAssignmentType]
    """Whatever is computed from it is a plain tensor."""

    whole_shape: torch.Size
    boxes: list[ChunkStorageMetadata]
    """Where its values lie in the whole tensor, in their order. The padding is in none of them."""

    @classmethod
    def of(cls, values: Tensor, whole_shape: torch.Size, rank: int) -> "Partition":
        """Return a view of a rank's flat values, which knows their place in the whole tensor."""
        start = rank * len(values)
        stop = min(start + len(values), whole_shape.numel())
        partition = values.detach().as_subclass(cls)
        partition.whole_shape = whole_shape
        partition.boxes = [
            ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))
            for corner, sizes in boxes_of_range(tuple(whole_shape), start, stop)
        ]
        return partition

    def size(self) -> torch.Size:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Return the whole tensor's shape, as a DTensor would. Loading compares it with the stored one."""
        return self.whole_shape

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return self.boxes

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties(self.dtype)
        items = []
        for box in self.boxes:
            data = TensorWriteData(box, properties, self.whole_shape)
            items.append(WriteItem(MetadataIndex(name, box.offsets), WriteItemType.SHARD, tensor_data=data))
        return items

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        corners = [box.offsets for box in self.boxes]
        assert index.offset is not None
        return split_into_boxes(self, self.boxes)[corners.index(index.offset)]


def boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Yield, in order, the boxes that make up the elements from `start` to `stop` of a flattened tensor."""
    if start >= stop:
        return
    if not shape:  # A single element.
        yield (), ()
        return

    row_shape = shape[1:]
    row_length = math.prod(row_shape)
    while start < stop:
        row, place_in_row = divmod(start, row_length)
        whole_rows = 0 if place_in_row else (stop - start) // row_length
        if whole_rows:
            yield (row, *[0] * len(row_shape)), (whole_rows, *row_shape)
            start += whole_rows * row_length
        else:
            # A part of one row is itself a range of a tensor, with one dimension fewer.
            length = min(stop - start, row_length - place_in_row)
            for corner, sizes in boxes_of_range(row_shape, place_in_row, place_in_row + length):
                yield (row, *corner), (1, *sizes)
            start += length
