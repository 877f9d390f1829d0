"""The three ways to give a model the sequences of a micro-batch. None of them pads a sequence.

From the fastest to the most general:

- a token tree, which computes a shared prefix once;
- packed rows, with the sequences end to end in one call of the model;
- single rows, with a call for each sequence. That is the model's own forward pass, so it is always right.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rlvr.algorithms.tensors import on_device
from rlvr.models.attention_hook import row_inputs
from rlvr.models.tower import Tower
from rlvr.training.attention.tree import TreeAttention
from rlvr.training.context import Context
from rlvr.training.packing import Tree, pack_rows
from rlvr.training.recurrence.tree import TreeRecurrence
from rlvr.training.rows import RowSplitter


@dataclass(frozen=True)
class Layout:
    """Sequences as a model reads them. Its outputs, joined over the calls and the ranks, are one long row."""

    calls: list[dict[str, Any]]
    """The arguments of each call of the model on this rank."""
    paths: list[np.ndarray]
    """For each sequence, the indices of its tokens in the whole row."""
    length: int
    """The number of tokens in the whole row."""
    held: range
    """The tokens that this rank computes. Without context parallelism, that is all of them."""


@dataclass(frozen=True)
class TreeLayout(Layout):
    """A layout as a token tree, with what its layers call."""

    attention: TreeAttention
    recurrence: TreeRecurrence


def as_tree(sequences: Sequence[Any], context: Context, *, flex: bool, varlen: bool) -> TreeLayout:
    """Lay sequences out as a tree, for a model with our hooks. `flex` and `varlen` choose the kernels."""
    tree = Tree.of(sequences).padded(context.size)
    attention = TreeAttention(tree, context.device, flex=flex)
    recurrence = TreeRecurrence(tree, context, varlen=varlen)

    length = len(tree.tokens)
    held = context.slices(length)[context.rank]
    own = slice(held.start, held.stop)
    inputs = row_inputs(attention.tokens[own], attention.positions[own], partial(context.attend, attention))
    inputs |= {"sinks_and_caps": True, "recurrence": recurrence}
    return TreeLayout([inputs], tree.paths, length, held, attention, recurrence)


def as_packed_rows(sequences: Sequence[Any], device: torch.device, splitter: RowSplitter) -> Layout:
    """Lay sequences out end to end, and tell the model's `splitter` where each one ends."""
    rows, paths = pack_rows(sequences)
    splitter.lengths = [len(row) for row in rows]

    tokens = on_device(np.concatenate(rows), device)[None]
    positions = np.concatenate([np.arange(len(row)) for row in rows])
    inputs = {
        "input_ids": tokens,
        "position_ids": on_device(positions, device)[None],
        # Without a mask, transformers would find the sequences in the positions, and make a dense one.
        "attention_mask": torch.ones_like(tokens),
        "use_cache": False,
    }
    return Layout([inputs], paths, len(positions), range(len(positions)))


def as_single_rows(sequences: Sequence[Any], device: torch.device) -> Layout:
    """Lay sequences out for a call each. If there are several ranks, all of them must call this."""
    rows, paths = pack_rows(sequences)
    if dist.is_initialized():
        # Ranks wait for each other in every layer, so those with fewer rows add some of one token.
        most_rows = torch.tensor(len(rows), device=device)
        dist.all_reduce(most_rows, dist.ReduceOp.MAX)
        rows += [np.zeros(1, np.int64)] * (int(most_rows.item()) - len(rows))

    calls = [{"input_ids": on_device(row, device)[None], "use_cache": False} for row in rows]
    length = sum(map(len, rows))
    return Layout(calls, paths, length, range(length))


def with_images(layout: Layout, sequences: Sequence[Any], tower: Tower) -> Layout:
    """Complete any of the three layouts of `keyed` sequences, with the images' features and positions."""
    keys, positions = tower.row(sequences, layout.paths, layout.length)
    calls = []
    start = layout.held.start
    for inputs in layout.calls:
        stop = start + inputs["input_ids"].shape[1]
        calls.append(inputs | tower.inputs(keys[start:stop], positions[:, start:stop]))
        start = stop
    return replace(layout, calls=calls)
