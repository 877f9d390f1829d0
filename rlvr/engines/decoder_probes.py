"""Choose the fastest decoder and prefix cache that are right for a model.

A fast path can be wrong for a model family without raising an error. So each one decodes a few tokens at
start-up, and is used only if its logits are those of the model's own forward pass.
"""

import logging
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlvr.engines.decoders import CachedDecoder, Decoder, PlainDecoder
from rlvr.engines.prefix_cache import PrefixCache, PrefixTree, Snapshots
from rlvr.engines.shared_decoder import SharedDecoder
from rlvr.models.probe import objection, own_logits, probe_tokens, try_hook

log = logging.getLogger(__name__)

TRIAL_RUNNING = ([0, 1, 2], [0, 1, 2], [1, 2], [1, 2])
"""Which of a trial's three sequences are running, at its start and then at each step.

The first ends early, so the trial also shows whether the others keep their own keys and values.
"""


@torch.inference_mode()
def choose_decoder(model: Any) -> type[Decoder]:
    """Return the fastest decoder that gives the model's own logits, and set the model up for it."""
    prompt, other_prompt, *replies = probe_tokens(model, 7, 5, 3, 3, 3)

    # Two copies of a prompt and a shorter one, so that both sharing and padding are tried.
    prompts = [prompt, prompt, other_prompt]
    expected = _expected_logits(model, prompts, replies)
    reason = try_hook(model, expected, partial(_trial_logits, model, SharedDecoder, prompts, replies))
    if reason is None:
        return SharedDecoder
    log.warning(f"The embedded engine decodes one prompt at a time, which is slower: {reason}.")

    prompts = [prompt, prompt, prompt]
    expected = _expected_logits(model, prompts, replies)
    reason = objection(model, expected, partial(_trial_logits, model, CachedDecoder, prompts, replies))
    if reason is None:
        return CachedDecoder
    log.warning(f"The embedded engine decodes without a cache, which is much slower: {reason}.")
    return PlainDecoder


def _expected_logits(model: Any, prompts: list[list[int]], replies: list[list[int]]) -> Tensor:
    """Return what `_trial_logits` should, from the model's own forward pass on each whole sequence."""
    by_sequence = []  # Each is [step, vocabulary], from the logits that follow the prompt.
    for prompt, reply in zip(prompts, replies, strict=True):
        by_sequence.append(own_logits(model, prompt + reply)[len(prompt) - 1 :])

    expected = []
    for step, running in enumerate(TRIAL_RUNNING):
        expected += [by_sequence[sequence][step] for sequence in running]
    return torch.stack(expected)


def _trial_logits(
    model: Any, decoder_class: type[Decoder], prompts: list[list[int]], replies: list[list[int]]
) -> Tensor:
    """Feed fixed replies through a decoder. Return the logits of all steps, one step after another."""
    decoder = decoder_class(model, prompts, len(TRIAL_RUNNING))
    logits = [decoder.start()]
    for step, (before, running) in enumerate(pairwise(TRIAL_RUNNING)):
        keep = torch.tensor([before.index(sequence) for sequence in running], device=model.device)
        tokens = torch.tensor([replies[sequence][step] for sequence in running], device=model.device)
        logits.append(decoder.step(keep, tokens))
    return torch.cat(logits)


@torch.inference_mode()
def choose_prefix_cache(model: Any, decoder_class: type[Decoder]) -> PrefixCache | None:
    """Return an empty prefix cache for a decoder, or None if the model cannot go on from one."""
    if decoder_class is SharedDecoder:
        return PrefixTree()
    if decoder_class is not CachedDecoder:
        return None

    # Decoding adds one token at a time to a cache. A later turn adds many, which a model may get wrong.
    first, second = probe_tokens(model, 7, 4)
    expected = own_logits(model, first + second)[len(first) :]

    def compute() -> Tensor:
        _check_recurrent_states_are_used(model, first, second)
        return _logits_after(model, _snapshot_of(model, first), second)

    reason = objection(model, expected, compute)
    if reason is None:
        return Snapshots()
    log.warning(f"The embedded engine reads the whole conversation again at each turn: {reason}.")
    return None


def _check_recurrent_states_are_used(model: Any, first: list[int], second: list[int]) -> None:
    """Raise `NotImplementedError` if a model ignores its recurrent states when it gets several tokens.

    In bf16, rounding could hide that in a comparison of logits. A NaN in a state cannot be overlooked.
    """
    cache = _snapshot_of(model, first)
    states = []
    for layer in cache.layers:
        layer_states = getattr(layer, "recurrent_states", {})
        states += [state for state in layer_states.values() if state is not None]
    for state in states:
        state.fill_(torch.nan)

    logits = _logits_after(model, cache, second)
    if states and logits.isfinite().all():
        raise NotImplementedError("it starts its recurrent states anew when it reads several tokens")


def _snapshot_of(model: Any, tokens: list[int]) -> Any:
    """Return the model's cache after some tokens. It is a copy, as one from `Snapshots` would be."""
    input_ids = torch.tensor([tokens], device=model.device)
    return deepcopy(model(input_ids=input_ids, use_cache=True).cache)


def _logits_after(model: Any, cache: Any, tokens: list[int]) -> Tensor:
    """Add tokens to a cache in one pass, and return their logits: [token, vocabulary]."""
    input_ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=input_ids, cache=cache, use_cache=True).logits[0]
