"""Context parallelism: some ranks share one micro-batch, and each holds a slice of its tokens.

Most of a model works on one token at a time, and needs nothing from the other ranks. For attention and the
delta rule, the ranks exchange their slices of the tokens for slices of the heads, and back, as in Ulysses
(Jacobs et al., 2023). Each rank then sees the whole tree, so the kernels need not know of any slices.

Every rank of the group has the same tree, and so knows what the others send without asking. With a single
rank nothing is sent, so the rest of the trainer has one path for both.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlvr.algorithms.tensors import on_device


class Context:
    """This rank's place among those that share a micro-batch. They must all make the same calls.

    Args:
        device: Where the model computes.
        group: The ranks' process group, or None if this rank holds all the tokens.
    """

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None = None) -> None:
        self.device = device
        self._group = group
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1

    def slices(self, length: int) -> list[range]:
        """Return the tokens that each rank holds of a row, whose length must be a multiple of the ranks."""
        tokens = length // self.size
        return [range(rank * tokens, (rank + 1) * tokens) for rank in range(self.size)]

    def own_heads(self, heads: int) -> int:
        """Return how many of a tensor's heads each rank has after `split_heads`."""
        return math.lcm(heads, self.size) // self.size

    def split_heads(self, tensor: Tensor) -> Tensor:
        """Turn [this rank's tokens, heads, ...] into [all tokens, this rank's heads, ...].

        Key heads that do not divide are repeated, so that each rank gets those that its query heads read.
        """
        if self.size == 1:
            return tensor
        heads = tensor.shape[1]
        repeats = self.own_heads(heads) * self.size // heads
        if repeats > 1:
            tensor = tensor.repeat_interleave(repeats, 1)

        by_receiver = tensor.unflatten(1, (self.size, -1)).transpose(0, 1)  # [ranks, tokens, heads, ...]
        return self._exchange(by_receiver).flatten(0, 1)

    def split_tokens(self, tensor: Tensor) -> Tensor:
        """Turn [all tokens, this rank's heads, ...] back into [this rank's tokens, heads, ...]."""
        if self.size == 1:
            return tensor
        by_sender = self._exchange(tensor.unflatten(0, (self.size, -1)))  # [ranks, tokens, heads, ...]
        return by_sender.transpose(0, 1).flatten(1, 2)

    def attend(
        self,
        attention: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        *,
        sinks: Tensor | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Apply the whole tree's `attention` to this rank's tokens, with the arguments of `TreeAttention`."""
        operands = [
            self.split_heads(operand.transpose(0, 1)).transpose(0, 1) for operand in (query, key, value)
        ]
        if sinks is not None:
            sinks = sinks.chunk(self.size)[self.rank]
        output = attention(*operands, scale, window, sinks=sinks, cap=cap)
        return self.split_tokens(output.transpose(0, 1)).transpose(0, 1)

    def fetcher(self, length: int, wanted: list[np.ndarray]) -> Callable[[Tensor], Tensor]:
        """Plan how each rank gets any tokens of a row, whichever ranks hold them.

        Args:
            length: The number of tokens in the whole row.
            wanted: For each rank, the indices of the tokens that it gets. They may repeat.

        Returns:
            A function from [this rank's tokens, ...] to a new tensor of [its wanted tokens, ...].
        """
        if self.size == 1:
            return partial(torch.index_select, dim=0, index=on_device(wanted[0], self.device))

        held = self.slices(length)[self.rank]
        holders = [indices // len(held) for indices in wanted]
        to_send = [indices[ranks == self.rank] for indices, ranks in zip(wanted, holders, strict=True)]
        sent_counts = [len(indices) for indices in to_send]
        sent = on_device(np.concatenate(to_send) - held.start, self.device)

        # Tokens arrive sorted by the rank that holds them, and are then put in the order wanted.
        received_counts = np.bincount(holders[self.rank], minlength=self.size).tolist()
        arrival = np.argsort(holders[self.rank], kind="stable")
        order = on_device(np.argsort(arrival), self.device)

        def fetch(tensor: Tensor) -> Tensor:
            received = self._exchange(tensor.index_select(0, sent), sent_counts, received_counts)
            return received.index_select(0, order)

        return fetch

    def shares(self, count: int) -> list[np.ndarray]:
        """Deal the indices of some items out evenly. The last one is repeated to fill the last shares."""
        each = math.ceil(count / self.size)
        indices = np.minimum(np.arange(each * self.size), count - 1)
        return np.split(indices, self.size)

    def join_shares(self, values: Tensor, count: int) -> Tensor:
        """Turn each rank's values for its share, [..., share], into those of all `count` items on all ranks.

        Every rank then computes the same loss, and goes backward through its own share only. So the model's
        gradient is the sum over the ranks.
        """
        if self.size == 1:
            return values
        shares = [torch.empty_like(values, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(shares, values.detach().contiguous(), group=self._group)
        shares[self.rank] = values  # This one has a gradient.
        return torch.cat(shares, -1)[..., :count].clone()  # FSDP2 warns of an output that is a view.

    def _exchange(
        self, tensor: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Send so many rows to each rank, and return the rows received. By default, it is one each way."""
        one_each = [1] * self.size
        result = _AllToAll.apply(tensor, sent or one_each, received or one_each, self._group)
        assert isinstance(result, Tensor)
        return result


class _AllToAll(torch.autograd.Function):
    """An all-to-all whose gradient travels back the way that the rows came."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        """Return the rows from all ranks, by rank."""
        ctx.way_back = (received, sent, group)
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        """Return the gradient of the rows that this rank sent."""
        return _AllToAll.apply(grad_outputs[0], *ctx.way_back), None, None, None
