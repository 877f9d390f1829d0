"""The embedded engine's fast decoder, in which the samples of a prompt share its keys and values.

The batch is a grid. A *row* holds one prompt, and has up to `SLOTS` *slots*, one for each sequence that
continues that prompt:

    row 0: | prompt A ........ |  slot 0: a a a    slot 1: b b b    slot 2: c c c
    row 1: | prompt B | padding |  slot 0: d d d    slot 1: e e e    slot 2: (empty)

A sequence attends to its row's prompt and to its own slot. So a prompt is computed once, and its keys and
values are stored and read once for each row, not once for each sequence.

The grid exists only inside attention, which the model hands over through `attention_hook`. All other layers
see the running sequences side by side, so a sequence that has ended costs nothing there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvr.engines.decoders import Prompts
from rlvr.engines.prefill import Continuation, attend_to_past, in_passes, plan_continuations
from rlvr.engines.prefix_cache import PrefixTree, States
from rlvr.models.attention_hook import row_inputs
from rlvr.models.tower import Tower
from rlvr.training.attention.tree import TreeAttention
from rlvr.training.packing import Tree

SLOTS = 8
"""The most sequences that share one copy of a prompt's keys and values. A larger group takes more rows."""
PREFILL_TOKENS = 4096
"""The most tokens in one forward pass of a prefill, unless a single prompt is longer."""


@dataclass(frozen=True)
class LayerCache:
    """One attention layer's keys and values, for the whole batch."""

    prompt_keys: Tensor
    """[row, kv head, prompt token, head dim], padded on the right to the longest prompt."""
    prompt_values: Tensor
    reply_keys: Tensor
    """[row, kv head, slot, step, head dim]. Only the steps so far have been written."""
    reply_values: Tensor
    model_dtype: torch.dtype
    """The type in which the layer made them. On a CPU they are held in fp32, where attention is faster."""


class SharedDecoder:
    """A `Decoder` for many prompts at once, which computes each prompt once.

    The model must have been set to the attention hook.
    """

    def __init__(
        self,
        model: Any,
        prompts: Prompts,
        max_tokens: int,
        prefix_cache: PrefixTree | None = None,
        max_cached: Sequence[int] | None = None,
        tower: Tower | None = None,
    ) -> None:
        self.model = model
        self.tower = tower
        self.device = model.device
        self.max_tokens = max_tokens
        self.prefix_cache = prefix_cache

        self.prompts: list[Sequence[int]] = []
        """Each row's prompt."""
        self.places: list[tuple[int, int]] = []
        """Each sequence's row and slot."""
        for prompt, copies in groupby(prompts):
            for number, _ in enumerate(copies):
                slot = number % SLOTS
                if slot == 0:
                    self.prompts.append(prompt)
                row = len(self.prompts) - 1
                self.places.append((row, slot))

        self.max_cached = [len(prompt) - 1 for prompt in self.prompts]
        """For each row. The last token is always computed, for its logits."""
        for (row, _), limit in zip(self.places, max_cached or [], strict=False):
            self.max_cached[row] = min(self.max_cached[row], limit)
        self.prefilled: list[np.ndarray] = []
        self._prefilled_rows: dict[int, np.ndarray] = {}
        self._tokens_prefilled = 0

        self.slots = max(slot for _, slot in self.places) + 1
        """The number of slots in every row."""
        self.longest_prompt = max(len(prompt) for prompt in prompts)
        self.prompt_lengths = torch.tensor([len(prompt) for prompt in self.prompts], device=self.device)
        """[row]."""
        self.first_positions = self.prompt_lengths
        """[row]: the position of a reply's first token. Under M-RoPE an image takes fewer than its tokens."""
        if tower:
            self.first_positions = self.prompt_lengths.new_tensor(
                list(map(tower.next_position, self.prompts))
            )

        # The row and the slot of each sequence that is still running: [sequence].
        self.row_of, self.slot_of = torch.tensor(self.places, device=self.device).unbind(1)
        self.steps = 0
        """The number of tokens in each running sequence's slot."""
        self.layers: list[LayerCache] = []

    # Prefill.

    def start(self) -> Tensor:
        """Prefill what the prefix cache lacks of the prompts, and return logits: [sequence, vocabulary]."""
        logits = self._prefill()
        self.prefilled = [self._prefilled_rows[row] for row, _ in self.places]
        return logits

    def _prefill(self) -> Tensor:
        """Prefill whole prompts, or if the prefix cache has a part of any, only what is new."""
        plan = []
        if self.prefix_cache:
            plan = plan_continuations(self.prompts, self.prefix_cache, self.max_cached)
        if not any(continuation.cached_pieces for continuation in plan):
            return self._prefill_whole_prompts()[self.row_of]

        logits = torch.cat([self._prefill_continuations(part) for part in in_passes(plan, PREFILL_TOKENS)])
        # The logits are in the order of the plan, which is not that of the rows.
        planned_rows = self.row_of.new_tensor([continuation.row for continuation in plan])
        place_in_plan = planned_rows.argsort()  # [row]
        return logits[place_in_plan[self.row_of]]

    def _prefill_whole_prompts(self) -> Tensor:
        """Prefill all rows from their first tokens, a few at a time. Return logits: [row, vocabulary]."""
        logits = []
        first_row = 0
        tokens = len(self.prompts[0])
        for row in range(1, len(self.prompts)):
            if self.prompts[row] == self.prompts[row - 1]:
                continue  # In the same pass, a copy costs nothing.
            tokens += self.longest_prompt  # A pass writes each row's keys and values with their padding.
            if tokens > PREFILL_TOKENS:
                logits.append(self._prefill_tree(slice(first_row, row)))
                first_row = row
                tokens = len(self.prompts[row])
        logits.append(self._prefill_tree(slice(first_row, len(self.prompts))))
        return torch.cat(logits)

    def _prefill_tree(self, rows: slice) -> Tensor:
        """Prefill some rows in one forward pass, and return their logits: [row, vocabulary].

        The prompts are packed into a tree, as in training, so that a prefix they share is computed once.
        """
        tree = Tree.of(self.prompts[rows])
        self._note_pass(range(rows.start, rows.stop), tree.paths, len(tree.tokens))
        attention = TreeAttention(tree, self.device)
        # Where each token of each prompt is in the tree: [row, prompt token]. The padding repeats the last
        # token, so its keys and values are finite, and the last column is where each prompt ends.
        paths = [np.pad(path, (0, self.longest_prompt - len(path)), "edge") for path in tree.paths]
        tree_index = torch.from_numpy(np.stack(paths)).to(self.device)
        layer_numbers = count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            # `key` and `value` are [kv head, tree token, head dim].
            cache = self._layer_cache(next(layer_numbers), key, value)
            cache.prompt_keys[rows] = key[:, tree_index].transpose(0, 1)
            cache.prompt_values[rows] = value[:, tree_index].transpose(0, 1)
            return attention(query, key, value, scale, window)

        inputs = row_inputs(attention.tokens, attention.positions, attend)
        if self.tower:
            inputs |= self.tower.inputs(*self.tower.row(self.prompts[rows], tree.paths, len(tree.tokens)))
        return self.model(**inputs, logits_to_keep=tree_index[:, -1]).logits[0]

    def _prefill_continuations(self, continuations: list[Continuation]) -> Tensor:
        """Prefill the new tokens of some rows in one forward pass. Return logits: [continuation, vocabulary].

        The model gets those tokens end to end, and attention takes them apart again.
        """
        sizes = [each.new_tokens for each in continuations]
        tokens = np.concatenate([each.prompt[each.start :] for each in continuations])
        positions = np.concatenate([np.arange(each.start, len(each.prompt)) for each in continuations])
        indices = np.split(np.arange(len(tokens)), np.cumsum(sizes)[:-1])
        self._note_pass([each.row for each in continuations], indices, len(tokens))
        layer_numbers = count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            layer = next(layer_numbers)
            cache = self._layer_cache(layer, key, value)
            # One of each for each continuation: [head, new token, head dim].
            new_queries = query.split(sizes, dim=1)
            new_keys = key.split(sizes, dim=1)
            new_values = value.split(sizes, dim=1)

            outputs = []
            for index, continuation in enumerate(continuations):  # In order: a row may copy an earlier one.
                continuation.fill(cache.prompt_keys, 2 * layer, new_keys[index])
                continuation.fill(cache.prompt_values, 2 * layer + 1, new_values[index])
                length = len(continuation.prompt)
                keys = cache.prompt_keys[continuation.row, :, :length]
                values = cache.prompt_values[continuation.row, :, :length]
                outputs.append(attend_to_past(new_queries[index], keys, values, scale, window))
            return torch.cat(outputs, dim=1)

        inputs = row_inputs(self.row_of.new_tensor(tokens), self.row_of.new_tensor(positions), attend)
        if self.tower:
            rotary = [self.tower.positions(each.prompt)[:, each.start :] for each in continuations]
            inputs |= self.tower.inputs(tokens, np.concatenate(rotary, axis=1))
        last_tokens = self.row_of.new_tensor(sizes).cumsum(0) - 1
        return self.model(**inputs, logits_to_keep=last_tokens).logits[0]

    def _note_pass(self, rows: Sequence[int], indices: Sequence[np.ndarray], tokens: int) -> None:
        """Note where some rows' tokens are in a forward pass of so many tokens, for `prefilled`."""
        for row, row_indices in zip(rows, indices, strict=True):
            self._prefilled_rows[row] = self._tokens_prefilled + row_indices
        self._tokens_prefilled += tokens

    def _layer_cache(self, layer: int, key: Tensor, value: Tensor) -> LayerCache:
        """Return a layer's cache. The first call allocates it, for the prompts and for all steps.

        The sizes are taken from the layer's `key` and `value`, [kv head, token, head dim]. Those are right
        for any model, whatever its config calls them.
        """
        if layer == len(self.layers):
            dtype = torch.float32 if key.is_cpu else key.dtype
            rows = len(self.prompts)
            kv_heads = len(key)
            prompt_shape = (rows, kv_heads, self.longest_prompt)
            reply_shape = (rows, kv_heads, self.slots, self.max_tokens)
            cache = LayerCache(
                prompt_keys=key.new_empty(*prompt_shape, key.shape[-1], dtype=dtype),
                prompt_values=value.new_empty(*prompt_shape, value.shape[-1], dtype=dtype),
                reply_keys=key.new_empty(*reply_shape, key.shape[-1], dtype=dtype),
                reply_values=value.new_empty(*reply_shape, value.shape[-1], dtype=dtype),
                model_dtype=key.dtype,
            )
            self.layers.append(cache)
        return self.layers[layer]

    # Decoding.

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Add a token to each kept sequence, and return the logits that follow."""
        if len(keep) < len(self.row_of):
            self.row_of = self.row_of[keep]
            self.slot_of = self.slot_of[keep]
        self.steps += 1

        layers = iter(self.layers)
        masks: dict[int | None, Tensor] = {}  # By window, since layers with the same one share a mask.

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            cache = next(layers)
            dtype = cache.reply_keys.dtype
            cache.reply_keys[:, :, :, self.steps - 1] = self._to_grid(key.to(dtype))
            cache.reply_values[:, :, :, self.steps - 1] = self._to_grid(value.to(dtype))
            if window not in masks:
                masks[window] = self._prompt_mask(window)
            return self._attend_one_token(query, cache, masks[window], scale, window)

        positions = self.first_positions[self.row_of] + self.steps - 1
        return self.model(**row_inputs(tokens, positions, attend)).logits[0]

    def _attend_one_token(
        self, query: Tensor, cache: LayerCache, prompt_mask: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Attend from the newest token of each running sequence to its row's prompt and to its own slot.

        Below, `group` counts the query heads that share one kv head.

        Args:
            query: [query head, sequence, head dim].
            cache: The layer's keys and values, with this step's already in them.
            prompt_mask: What `_prompt_mask` returns for this window.
            scale: The factor on the scores.
            window: How many tokens each one sees, itself included, or None for all.

        Returns:
            [query head, sequence, head dim].
        """
        # All running sequences are at the same step, so a slice does for the replies what a mask would.
        first_step = max(0, self.steps - window) if window else 0
        reply_keys = cache.reply_keys[:, :, :, first_step : self.steps]
        reply_values = cache.reply_values[:, :, :, first_step : self.steps]

        kv_heads = cache.prompt_keys.shape[1]
        grouped = query.to(cache.prompt_keys.dtype).unflatten(0, (kv_heads, -1)).transpose(1, 2)
        queries = self._to_grid(grouped)  # [row, kv head, slot, group, head dim]

        # Slots and groups share the prompt's keys, so they are rows of one product that reads those once.
        prompt_scores = _scores(queries.flatten(2, 3), cache.prompt_keys).unflatten(2, (self.slots, -1))
        prompt_scores.add_(prompt_mask)  # [row, kv head, slot, group, prompt token]
        reply_scores = _scores(queries, reply_keys)  # [row, kv head, slot, group, step]

        # One softmax covers both parts.
        scores = torch.cat([prompt_scores, reply_scores], dim=-1)
        weights = scores.mul_(scale).softmax(-1).to(cache.prompt_values.dtype)
        prompt_weights = weights[..., : self.longest_prompt]
        reply_weights = weights[..., self.longest_prompt :]

        output = reply_weights @ reply_values  # [row, kv head, slot, group, head dim]
        output += (prompt_weights.flatten(2, 3) @ cache.prompt_values).view_as(output)

        running = output[self.row_of, :, self.slot_of]  # [sequence, kv head, group, head dim]
        return running.flatten(1, 2).to(query.dtype).transpose(0, 1)

    def _to_grid(self, states: Tensor) -> Tensor:
        """Turn [kv head, sequence, ...] into [row, kv head, slot, ...], with zeros in the empty slots."""
        rows = len(self.prompts)
        if len(self.row_of) == rows * self.slots:  # Every slot is running, so they are in the grid's order.
            return states.unflatten(1, (-1, self.slots)).transpose(0, 1).contiguous()
        grid = states.new_zeros(rows, len(states), self.slots, *states.shape[2:])
        grid[self.row_of, :, self.slot_of] = states.transpose(0, 1)
        return grid

    def _prompt_mask(self, window: int | None) -> Tensor:
        """Return what to add to this step's scores of the prompts: [row, 1, 1, 1, prompt token].

        It is -inf for padding and for tokens that have left the sliding window, and 0 for the others.
        """
        positions = torch.arange(self.longest_prompt, device=self.device)
        lengths = self.prompt_lengths[:, None]
        visible = positions < lengths  # [row, prompt token]
        if window is not None:
            visible &= positions >= lengths + self.steps - window
        return torch.where(visible, 0.0, -torch.inf)[:, None, None, None]

    # Storing for the next turn.

    def store(self, prefix_cache: PrefixTree, replies: Sequence[list[int]]) -> None:
        """Put each sequence into the prefix cache, but for its last token, which the model has not read."""
        for (row, slot), reply in zip(self.places, replies, strict=True):
            tokens = np.concatenate([np.asarray(self.prompts[row]), reply])[:-1]
            prefix_cache.add(tokens, partial(self._copy_states, row, slot))

    def _copy_states(self, row: int, slot: int, start: int, stop: int) -> States:
        """Copy the keys and values of one sequence's tokens from `start` to `stop`, in the model's type."""
        prompt_length = len(self.prompts[row])
        in_prompt = slice(min(start, prompt_length), min(stop, prompt_length))
        in_reply = slice(max(0, start - prompt_length), max(0, stop - prompt_length))

        def join(prompt_states: Tensor, reply_states: Tensor) -> Tensor:
            return torch.cat([prompt_states[row, :, in_prompt], reply_states[row, :, slot, in_reply]], dim=1)

        states = []
        for cache in self.layers:
            states.append(join(cache.prompt_keys, cache.reply_keys).to(cache.model_dtype))
            states.append(join(cache.prompt_values, cache.reply_values).to(cache.model_dtype))
        return states


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Multiply [..., query, head dim] and [..., key, head dim] into [..., query, key], in fp32.

    In bf16, a large score would be rounded by enough to change its weight.
    """
    if keys.dtype == torch.float32:
        return queries @ keys.mT
    # `bmm` can give fp32 from bf16 operands, but takes only one batch dimension.
    product = torch.bmm(queries.flatten(0, -3), keys.flatten(0, -3).mT, out_dtype=torch.float32)
    return product.unflatten(0, keys.shape[:-2])
