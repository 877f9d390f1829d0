"""Ways to get next-token logits for a batch, fastest first, and the probe that chooses among them."""

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from itertools import count, groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlvr.engines.prefill import Continuation, attend_to_past, in_passes, plan_continuations
from rlvr.engines.prefix_cache import PrefixCache, PrefixTree, Snapshots, States
from rlvr.models.attention_hook import row_inputs
from rlvr.models.probe import objection, own_logits, probe_tokens, try_hook
from rlvr.training.attention.tree import TreeAttention
from rlvr.training.packing import Tree

log = logging.getLogger(__name__)

SLOTS = 8
"""The most sequences that share one copy of a prompt's keys and values."""
PREFILL_TOKENS = 4096
SNAPSHOT_MARGIN = 8
"""A snapshot leaves out so many of a prompt's last tokens. Templates rewrite those, such as a `<think>`."""

Prompts = Sequence[Sequence[int]]


class Decoder(Protocol):
    """Decodes one batch. It is given a prompt for each sequence, with equal prompts side by side.

    `kept` is the prefix cache that `choose_prefix_cache` made for this decoder, or None.
    """

    def __init__(self, model: Any, prompts: Prompts, max_tokens: int, kept: Any = None) -> None: ...

    def start(self) -> Tensor:
        """Return the logits that follow each sequence's prompt."""
        ...

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Keep these of the running sequences, add a token to each, and return the logits that follow."""
        ...

    def store(self, kept: Any, replies: Sequence[list[int]]) -> None:
        """Put what the next turns can use into a prefix cache, given each sequence's sampled tokens."""
        ...


class SharedDecoder:
    """Decodes many prompts at once through the attention hook, computing each prompt once.

    A row of the cache holds one prompt, and beside it the new tokens of each of its slots. Finished
    sequences leave every layer but attention. On a CPU the cache is fp32, in which attention is faster.
    """

    def __init__(self, model: Any, prompts: Prompts, max_tokens: int, kept: PrefixTree | None = None) -> None:
        self.model = model
        self.device = model.device
        self.max_tokens = max_tokens
        self.kept = kept
        self.prompts: list[Sequence[int]] = []
        """Each row's."""
        self.places: list[tuple[int, int]] = []
        """Each sequence's row and slot."""
        for prompt, copies in groupby(prompts):
            for copy, _ in enumerate(copies):
                if copy % SLOTS == 0:
                    self.prompts.append(prompt)
                self.places.append((len(self.prompts) - 1, copy % SLOTS))
        # The places of the sequences that are still running.
        self.row, self.slot = torch.tensor(self.places, device=self.device).unbind(1)
        self.slots = max(slot for _, slot in self.places) + 1
        self.width = max(map(len, prompts))
        self.lengths = torch.tensor(list(map(len, self.prompts)), device=self.device)
        self.steps = 0
        self.cache: list[list[Tensor]] = []
        """Each layer's keys and values: [row, head, token, width], then [row, head, slot, step, width]."""
        self.dtypes: list[torch.dtype] = []
        """The type in which each layer made them."""

    def start(self) -> Tensor:
        """Read what is not yet known of the prompts, a few thousand tokens at a time."""
        plan = plan_continuations(self.prompts, self.kept) if self.kept else []
        if not any(continuation.pieces for continuation in plan):  # The prefix cache has nothing of use.
            return self._read_whole_prompts()[self.row]
        logits = torch.cat([self._continue(rows) for rows in in_passes(plan, PREFILL_TOKENS)])
        place_in_plan = self.row.new_tensor([continuation.row for continuation in plan]).argsort()
        return logits[place_in_plan[self.row]]

    def _read_whole_prompts(self) -> Tensor:
        """Return the logits that follow each row's prompt."""
        logits = []
        first = 0
        tokens = len(self.prompts[0])
        for row in range(1, len(self.prompts)):
            if self.prompts[row] == self.prompts[row - 1]:
                continue  # In the same pass, a copy costs nothing.
            tokens += self.width
            if tokens > PREFILL_TOKENS:
                logits.append(self._prefill(slice(first, row)))
                first = row
                tokens = len(self.prompts[row])
        logits.append(self._prefill(slice(first, len(self.prompts))))
        return torch.cat(logits)

    def _prefill(self, rows: slice) -> Tensor:
        """Read some rows' prompts as a tree, and fill their part of the cache."""
        tree = Tree.of(self.prompts[rows])
        attention = TreeAttention(tree, self.device)
        layers = count()
        padded = np.stack([np.pad(path, (0, self.width - len(path)), "edge") for path in tree.paths])
        index = torch.from_numpy(padded).to(self.device)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = self._prompt_states(next(layers), key, value)
            keys[rows] = key[:, index].transpose(0, 1)
            values[rows] = value[:, index].transpose(0, 1)
            return attention(query, key, value, scale, window)

        inputs = row_inputs(attention.tokens, attention.positions, attend)
        return self.model(**inputs, logits_to_keep=index[:, -1]).logits[0]

    def _continue(self, rows: list[Continuation]) -> Tensor:
        """Read the new tokens of some rows, one row after another, and fill their part of the cache."""
        sizes = [each.new_tokens for each in rows]
        tokens = np.concatenate([each.prompt[each.start :] for each in rows])
        positions = np.concatenate([np.arange(each.start, len(each.prompt)) for each in rows])
        layers = count()

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            layer = next(layers)
            keys, values = self._prompt_states(layer, key, value)
            outputs = []
            parts = zip(rows, query.split(sizes, 1), key.split(sizes, 1), value.split(sizes, 1), strict=True)
            for each, own_query, own_key, own_value in parts:
                each.fill(keys, 2 * layer, own_key)
                each.fill(values, 2 * layer + 1, own_value)
                whole = (each.row, slice(None), slice(len(each.prompt)))
                outputs.append(attend_to_past(own_query, keys[whole], values[whole], scale, window))
            return torch.cat(outputs, dim=1)

        inputs = row_inputs(self.row.new_tensor(tokens), self.row.new_tensor(positions), attend)
        last_tokens = self.row.new_tensor(sizes).cumsum(0) - 1
        return self.model(**inputs, logits_to_keep=last_tokens).logits[0]

    def _prompt_states(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's keys and values of the prompts. The first call makes room for all of the layer."""
        if layer == len(self.cache):
            dtype = torch.float32 if key.is_cpu else key.dtype
            start = (len(self.prompts), len(key))
            sizes = [(*start, self.width), (*start, self.slots, self.max_tokens)]
            self.cache.append(
                [x.new_empty(*size, x.shape[-1], dtype=dtype) for size in sizes for x in (key, value)]
            )
            self.dtypes.append(key.dtype)
        return self.cache[layer][:2]

    def store(self, kept: PrefixTree, replies: Sequence[list[int]]) -> None:
        """Keep each sequence, but for its last token, which the model has not read."""
        for (row, slot), reply in zip(self.places, replies, strict=True):
            tokens = np.concatenate([np.asarray(self.prompts[row]), reply])[:-1]
            kept.add(tokens, partial(self._states, row, slot))

    def _states(self, row: int, slot: int, start: int, stop: int) -> States:
        """Copy the keys and values of a part of one sequence, in the model's own type."""
        length = len(self.prompts[row])
        in_prompt = slice(min(start, length), min(stop, length))
        in_reply = slice(max(0, start - length), max(0, stop - length))
        states = []
        for (keys, values, own_keys, own_values), dtype in zip(self.cache, self.dtypes, strict=True):
            for shared, own in (keys, own_keys), (values, own_values):
                states.append(
                    torch.cat([shared[row, :, in_prompt], own[row, :, slot, in_reply]], 1).to(dtype)
                )
        return states

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Add a token to each kept sequence."""
        if len(keep) < len(self.row):
            self.row, self.slot = self.row[keep], self.slot[keep]
        self.steps += 1
        layers, masks, steps = iter(self.cache), {}, self.steps

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values, own_keys, own_values = next(layers)
            for stored, new in (own_keys, key), (own_values, value):
                stored[:, :, :, steps - 1] = self._spread(new.to(keys.dtype))
            if window not in masks:
                masks[window] = self._mask(window)
            own = slice(max(0, steps - (window or steps)), steps)
            # [row, key head, slot, query head, width]: the queries that share keys are rows of one product.
            queries = self._spread(query.to(keys.dtype).unflatten(0, (len(key), -1)).transpose(1, 2))
            shared = _scores(queries.flatten(2, 3), keys).unflatten(2, (self.slots, -1)).add_(masks[window])
            scores = torch.cat([shared, _scores(queries, own_keys[:, :, :, own])], -1)
            weights = scores.mul_(scale).softmax(-1).to(values.dtype)
            output = weights[..., self.width :] @ own_values[:, :, :, own]
            output += (weights[..., : self.width].flatten(2, 3) @ values).view_as(output)
            return output[self.row, :, self.slot].flatten(1, 2).to(query.dtype).transpose(0, 1)

        return self.model(**row_inputs(tokens, self.lengths[self.row] + steps - 1, attend)).logits[0]

    def _spread(self, states: Tensor) -> Tensor:
        """Turn [head, sequence, ...] into [row, head, slot, ...], with zeros in the empty slots."""
        if len(self.row) == len(self.prompts) * self.slots:
            return states.unflatten(1, (-1, self.slots)).transpose(0, 1).contiguous()
        grid = states.new_zeros(len(self.prompts), len(states), self.slots, *states.shape[2:])
        grid[self.row, :, self.slot] = states.transpose(0, 1)
        return grid

    def _mask(self, window: int | None) -> Tensor:
        """Return what to add to this step's scores of the prompts."""
        columns, lengths = torch.arange(self.width, device=self.device), self.lengths[:, None]
        visible = columns < lengths
        if window is not None:
            visible &= columns >= lengths + self.steps - window
        return torch.where(visible, 0.0, -torch.inf)[:, None, None, None]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Multiply into fp32. In bf16, a large score would be rounded by enough to change its weight."""
    if keys.dtype == torch.float32:
        return queries @ keys.mT
    product = torch.bmm(queries.flatten(0, -3), keys.flatten(0, -3).mT, out_dtype=torch.float32)
    return product.unflatten(0, keys.shape[:-2])


class CachedDecoder:
    """Decodes copies of a single prompt with the model's own cache, so that nothing is ever padded."""

    def __init__(self, model: Any, prompts: Prompts, max_tokens: int, kept: Snapshots | None = None) -> None:
        self.model = model
        self.prompt = np.asarray(prompts[0])
        self.size = len(prompts)
        self.kept = kept
        self.cache: Any = None

    def start(self) -> Tensor:
        """Read what is not yet known of the prompt, and copy its cache for each sequence."""
        known = 0
        if self.kept:
            self.cache, known = self.kept.find(self.prompt)
            lasting = len(self.prompt) - SNAPSHOT_MARGIN
            if lasting > known:
                self._read(self.prompt[known:lasting])
                self.kept.add(self.prompt[:lasting], self.cache)
                known = lasting
        logits = self._read(self.prompt[known:])
        self.cache.reorder_cache(torch.zeros(self.size, dtype=torch.long, device=self.model.device))
        return logits.expand(self.size, -1)

    def _read(self, tokens: np.ndarray) -> Tensor:
        """Add tokens of the prompt to the cache, and return the logits that follow."""
        input_ids = torch.tensor(tokens, dtype=torch.long, device=self.model.device)[None]
        output = self.model(input_ids=input_ids, cache=self.cache, use_cache=True, logits_to_keep=1)
        self.cache = output.cache
        return output.logits[:, -1]

    def store(self, kept: Snapshots, replies: Sequence[list[int]]) -> None:
        """Keep no reply: a snapshot with one would be useless if the next prompt changed any of it."""

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Add a token to each kept sequence."""
        if len(keep) < self.size:
            self.cache.reorder_cache(keep)
            self.size = len(keep)
        return self.model(input_ids=tokens[:, None], cache=self.cache, use_cache=True).logits[:, -1]


class PlainDecoder:
    """Decodes copies of a single prompt by reading every sequence again at every step."""

    def __init__(self, model: Any, prompts: Prompts, max_tokens: int, kept: None = None) -> None:
        self.model = model
        self.tokens = torch.tensor(list(map(list, prompts)), device=model.device)

    def start(self) -> Tensor:
        """Read the prompt once."""
        return (
            self.model(input_ids=self.tokens[:1], use_cache=False).logits[:, -1].expand(len(self.tokens), -1)
        )

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Add a token to each kept sequence."""
        self.tokens = torch.cat([self.tokens[keep], tokens[:, None]], dim=1)
        return self.model(input_ids=self.tokens, use_cache=False).logits[:, -1]

    def store(self, kept: None, replies: Sequence[list[int]]) -> None:
        """Do nothing: there is no cache to keep."""


@torch.inference_mode()
def choose_decoder(model: Any) -> type[Decoder]:
    """Return the fastest decoder that gives the model's own logits, and set the model up for it."""
    prompt, other, *tails = probe_tokens(model, 7, 5, 3, 3, 3)

    def trial(decoder: type[Decoder], prompts: list[list[int]]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Return the right logits for three steps, in which the first sequence ends early, and a try."""
        own = [own_logits(model, p + tail)[len(p) - 1 :] for p, tail in zip(prompts, tails, strict=True)]
        expected = torch.stack([own[i][step] for step in range(4) for i in range(step > 1, 3)])

        def compute() -> Tensor:
            batch, tokens = decoder(model, prompts, 4), torch.tensor(tails, device=model.device)
            logits = [batch.start()]
            for step, keep in enumerate([[0, 1, 2], [1, 2], [0, 1]]):
                logits.append(batch.step(tokens.new_tensor(keep), tokens[-len(keep) :, step]))
            return torch.cat(logits)

        return expected, compute

    if (reason := try_hook(model, *trial(SharedDecoder, [prompt, prompt, other]))) is None:
        return SharedDecoder
    log.warning(f"The embedded engine decodes one prompt at a time, which is slower: {reason}.")
    if (reason := objection(model, *trial(CachedDecoder, [prompt] * 3))) is None:
        return CachedDecoder
    log.warning(f"The embedded engine decodes without a cache, which is much slower: {reason}.")
    return PlainDecoder


@torch.inference_mode()
def choose_prefix_cache(model: Any, decoder: type[Decoder]) -> PrefixCache | None:
    """Return an empty prefix cache for a decoder, or None if the model cannot go on from one."""
    if decoder is SharedDecoder:
        return PrefixTree()
    if decoder is not CachedDecoder:
        return None
    first, second = probe_tokens(model, 7, 4)

    def read_in_two_passes(*, spoil_states: bool) -> Tensor:
        cache = model(input_ids=torch.tensor([first], device=model.device), use_cache=True).cache
        cache = deepcopy(cache)
        states = [
            state for layer in cache.layers for state in getattr(layer, "recurrent_states", {}).values()
        ]
        states = [state for state in states if state is not None and spoil_states]
        for state in states:
            state.fill_(torch.nan)
        input_ids = torch.tensor([second], device=model.device)
        logits = model(input_ids=input_ids, cache=cache, use_cache=True).logits[0]
        if states and logits.isfinite().all():
            raise NotImplementedError("it starts its recurrent states anew when it reads several tokens")
        return logits

    def compute() -> Tensor:
        # In bf16, rounding could hide that a state was ignored. A NaN in it cannot be overlooked.
        read_in_two_passes(spoil_states=True)
        return read_in_two_passes(spoil_states=False)

    reason = objection(model, own_logits(model, first + second)[len(first) :], compute)
    if reason is None:
        return Snapshots()
    log.warning(f"The embedded engine reads the whole conversation again at each turn: {reason}.")
    return None
