"""The gated delta rule over a token tree, in a few calls of the model's own kernel.

The kernel takes sequences, each with the state to start from, and returns the states in which they end. So
the tree is cut into runs, and each run starts from its parent's last state, through which the gradient flows
back. Runs that do not wait for each other share a call:

- One call takes all the inner runs of the same depth, such as the prompts of several groups.
- The last call takes all the leaves, such as the replies.

So the number of calls grows with the longest path and its forks, and not with the number of branches.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.tensors import on_device
from rlvr.models.recurrence_hook import DeltaKernel
from rlvr.training.packing import Tree

CHUNK = 64
"""The kernel works through a sequence in chunks of so many tokens, and pads the last."""
MIN_FILL = 0.75
"""In a batch of padded runs, the shortest has at least this share of the longest one's chunks."""
MAX_PADDED_RUN = 16 * CHUNK
"""Longer runs are cut for transformers' own kernel, whose backward pass is quadratic in a run's length."""


@dataclass(eq=False)
class _Run:
    """Consecutive tokens of a path, which the kernel takes as one sequence."""

    tokens: np.ndarray
    """Their indices in the tree."""
    parent: "_Run | None"
    """The run from whose last state this one starts. With None, it starts from zeros."""
    depth: int
    """The number of runs that must be computed before it."""
    is_leaf: bool

    @property
    def chunks(self) -> int:
        """The number of chunks in which the kernel computes it."""
        return -(-len(self.tokens) // CHUNK)


class TreeDeltaRule:
    """The delta rule of every recurrent layer over one tree.

    Args:
        tree: The tokens of the forward pass.
        device: Where the model computes.
        varlen: Whether the kernel takes sequences end to end, with `cu_seqlens`. flash-linear-attention's
            does. For transformers' own, runs of similar length are padded to a batch.
    """

    def __init__(self, tree: Tree, device: torch.device, *, varlen: bool) -> None:
        self._calls: list[_Call] = []
        max_tokens = len(tree.tokens) if varlen else MAX_PADDED_RUN
        for stage in _stages(_runs(tree, max_tokens)):
            batches = [stage] if varlen else _by_length(stage)
            self._calls += [_Call(runs, device, varlen=varlen) for runs in batches]

        # All calls' operands are gathered at once. The backward pass of each gather is as large as the tree.
        tokens = np.concatenate([call.tokens.ravel() for call in self._calls])
        self._tokens = on_device(np.maximum(tokens, 0), device)
        self._padding = on_device(np.flatnonzero(tokens < 0), device)

        # A token that is in several runs has the same output in each, so any one of them will do.
        places = np.empty(len(tree.tokens), np.int64)
        places[tokens[tokens >= 0]] = np.flatnonzero(tokens >= 0)
        self._places = on_device(places, device)

    def __call__(
        self, kernel: DeltaKernel, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Compute one layer's delta rule.

        Args:
            kernel: The model's own function.
            query: [tokens, key_heads, key_dim]
            key: [tokens, key_heads, key_dim]
            value: [tokens, heads, value_dim]
            log_decay: [tokens, heads], the logarithm of the factor by which each token shrinks the state.
            beta: [tokens, heads], how strongly each token writes to the state.

        Returns:
            [tokens, heads, value_dim]
        """
        operands = [operand.index_select(0, self._tokens) for operand in (query, key, value, log_decay, beta)]
        # Padding that neither shrinks the state nor writes to it leaves a run's last state as it is.
        for gate in operands[-2:]:
            gate.index_fill_(0, self._padding, 0)
        sizes = [call.tokens.size for call in self._calls]
        operands_by_call = zip(*(operand.split(sizes) for operand in operands), strict=True)

        _, heads, value_dim = value.shape
        zeros = value.new_zeros(heads, key.shape[-1], value_dim, dtype=torch.float32)
        states: dict[_Run | None, Tensor] = {None: zeros}
        outputs = []
        for call, call_operands in zip(self._calls, operands_by_call, strict=True):
            outputs.append(call.compute(kernel, call_operands, states))
        return torch.cat(outputs).index_select(0, self._places)


class _Call:
    """One call of the kernel, on runs whose parents earlier calls have computed."""

    def __init__(self, runs: list[_Run], device: torch.device, *, varlen: bool) -> None:
        self._runs = runs
        lengths = [len(run.tokens) for run in runs]

        self.tokens: np.ndarray
        """[rows, tokens]: the indices of the kernel's tokens in the tree, with -1 for padding."""
        self._borders: dict[str, Tensor] = {}
        if varlen:
            self.tokens = np.concatenate([run.tokens for run in runs])[None]
            # With a copy on the host, the kernel need not wait for the device to learn the lengths.
            borders = torch.as_tensor(np.cumsum([0, *lengths]))
            self._borders = {"cu_seqlens": on_device(borders, device), "cu_seqlens_cpu": borders}
        else:
            self.tokens = np.full((len(runs), max(lengths)), -1)
            for row, run in zip(self.tokens, runs, strict=True):
                row[: len(run.tokens)] = run.tokens

        self._parents = list(dict.fromkeys(run.parent for run in runs))
        numbers = {parent: number for number, parent in enumerate(self._parents)}
        self._parent_numbers = on_device([numbers[run.parent] for run in runs], device)

    def compute(
        self, kernel: DeltaKernel, operands: tuple[Tensor, ...], states: dict[_Run | None, Tensor]
    ) -> Tensor:
        """Return the outputs, [rows * tokens, heads, value_dim]. Add the runs' last states to `states`."""
        query, key, value, log_decay, beta = (operand.unflatten(0, self.tokens.shape) for operand in operands)
        parent_states = torch.stack([states[parent] for parent in self._parents])
        output, last_states = kernel(
            query,
            key,
            value,
            g=log_decay,
            beta=beta,
            initial_state=parent_states.index_select(0, self._parent_numbers),
            output_final_state=not self._runs[0].is_leaf,
            **self._borders,
        )
        if last_states is not None:
            states.update(zip(self._runs, last_states.unbind(), strict=True))
        return output.flatten(0, 1)


def _runs(tree: Tree, max_tokens: int) -> list[_Run]:
    """Cut a tree into runs at its forks, and after `max_tokens` without one.

    Replies often share a few words before they part, which would take a call for each such fork. So an inner
    run of less than a chunk is not computed on its own: each of its children starts by repeating it.
    """
    pieces = []
    for segment in tree.segments():
        pieces += [segment[start : start + max_tokens] for start in range(0, len(segment), max_tokens)]

    parents = tree.parents()
    ending_at: dict[int, _Run] = {}
    runs = []
    for piece in pieces:
        tokens = np.arange(piece.start, piece.stop)
        parent = ending_at.get(int(parents[piece.start]))
        if parent and len(parent.tokens) < CHUNK:
            tokens = np.concatenate([parent.tokens, tokens])
            parent = parent.parent

        depth = parent.depth + 1 if parent else 0
        run = _Run(tokens, parent, depth, is_leaf=tree.ends[piece.start] == piece.stop)
        ending_at[piece[-1]] = run
        if run.is_leaf or len(tokens) >= CHUNK:
            runs.append(run)
    return runs


def _stages(runs: list[_Run]) -> list[list[_Run]]:
    """Group the runs that can be computed together: the inner ones by depth, and then all the leaves."""
    inner = defaultdict[int, list[_Run]](list)
    leaves = []
    for run in runs:
        if run.is_leaf:
            leaves.append(run)
        else:
            inner[run.depth].append(run)
    return [*(inner[depth] for depth in sorted(inner)), leaves]


def _by_length(runs: list[_Run]) -> list[list[_Run]]:
    """Split runs into batches that need little padding."""
    batches: list[list[_Run]] = []
    for run in sorted(runs, key=lambda run: -run.chunks):
        if batches and run.chunks >= MIN_FILL * batches[-1][0].chunks:
            batches[-1].append(run)
        else:
            batches.append([run])
    return batches
