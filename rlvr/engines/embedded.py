"""The engine that needs no server: batched decoding with transformers, in a thread of the driver."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from rlvr.engines.base import NOTHING, Completion, Engine, Request, Route
from rlvr.engines.config import EmbeddedConfig
from rlvr.engines.decoders import Decoder, SharedDecoder, choose_decoder, choose_prefix_cache
from rlvr.engines.few_rows import fast_linears
from rlvr.engines.prefix_cache import PrefixCache, Round
from rlvr.engines.sampling import decode, plan_batches
from rlvr.errors import RunError
from rlvr.models.attention_hook import HOOK
from rlvr.models.hardware import Hardware, is_out_of_memory
from rlvr.models.loading import ADAPTER_CONFIG, load_model
from rlvr.utils.torch_thread import TorchThread

log = logging.getLogger(__name__)

PATIENCE, LATER_PATIENCE = 30.0, 2.0
"""Seconds that requests wait for an episode's first request, and for one that follows a tool."""

Waiting = list[tuple[Request, asyncio.Future[Completion]]]


class EmbeddedEngine(Engine):
    """Has its own copy of the weights, in the compute type.

    It starts on the waiting requests only when no announced request is missing. The batches, and with
    them every bit of the result, are then the same in whatever order the requests arrived. The requests
    that it takes at once are a round.

    Between rounds it keeps keys and values in a prefix cache, until the weights change. A cached start
    changes the last bits of the logits, so a round of first turns leaves the cache alone. No rollout then
    depends on what was sampled before it, which a resumed run would not know.
    """

    def __init__(self, base: Path, hardware: Hardware, config: EmbeddedConfig) -> None:
        self._base = base
        self._hardware = hardware
        self._config = config
        self._model: Any = None
        self._decoder: type[Decoder] | None = None
        self._version = -1
        self._waiting: Waiting = []
        self._expected: dict[object, float] = {}
        self._changed = asyncio.Event()
        self._server: asyncio.Task[None] | None = None
        self._interrupted = False
        self._thread = TorchThread("engine")
        self._taken: Waiting = []
        """The requests of the round in hand."""
        self._round = 0
        self._kept: PrefixCache | None = None
        self._most_kept = config.cache_tokens
        self._warned_of_overflow = False
        self._store_first_turns: Callable[[], None] | None = None
        """Copies the last batch of first turns into the prefix cache. Single turns never pay for that."""
        self._answered: WeakSet[Route] = WeakSet()
        """The routes that have had a whole reply."""
        self._between_turns: dict[object, int] = {}
        """For each episode that may make another call, the round of its last."""

    async def load(self, weights: Path, version: int) -> None:
        """Load weights, once the batch in hand has its next token."""
        self._interrupted = True
        await self._thread.run(self._load, weights, version)

    async def copy(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Like `load`, but from tensors, which are laid over the starting model's."""
        self._interrupted = True
        await self._thread.run(self._copy, weights, version)

    def expect(self, *, first: bool = True) -> Callable[[], None]:
        """Hold decoding back until the result is called."""
        ticket = object()
        self._expected[ticket] = PATIENCE if first else LATER_PATIENCE
        if not first:
            self._between_turns[ticket] = self._round

        def arrived() -> None:
            self._expected.pop(ticket, None)
            self._between_turns.pop(ticket, None)
            self._changed.set()

        return arrived

    async def _sample(self, request: Request) -> Completion:
        """Queue a request, and wait for its batch."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await future

    async def sleep(self) -> None:
        """Free the prefix cache before an update, unless episodes go on beside it, as with staleness."""
        requests = self._waiting + self._taken
        if self._between_turns or not all(future.done() for _, future in requests):
            return
        await self._thread.run(self._forget)
        if self._hardware.device.type == "cuda":
            await self._thread.run(torch.cuda.empty_cache)  # The trainer's ranks may be other processes.

    async def close(self) -> None:
        """Abandon the batch in hand at its next token, and end the thread."""
        self._interrupted = True
        if self._server:
            self._server.cancel()
        self._thread.close()
        self._forget()
        self._model = None

    async def _serve(self) -> None:
        """Decode until no request is waiting. A failure goes to all the requests in hand."""
        while self._waiting:
            await asyncio.sleep(0)  # The last batch's callers announce their next requests.
            while self._expected:
                self._changed.clear()
                try:
                    await asyncio.wait_for(self._changed.wait(), max(self._expected.values()))
                except TimeoutError:
                    self._expected.clear()
            self._taken = self._waiting
            self._waiting = []
            self._round += 1
            oldest_needed = min(self._between_turns.values(), default=self._round)
            round = Round(self._round, self._most_kept, oldest_needed)
            later_turns = any(request.route in self._answered for request, _ in self._taken)
            cached = later_turns and self._kept is not None and self._most_kept > 0
            try:
                await self._thread.run(self._decode, self._taken, round, cached)
            except Exception as error:
                await self._recover(error, cached)
            self._taken = []

    async def _recover(self, error: Exception, cached: bool) -> None:
        """Fail the requests in hand. If the prefix cache took their memory, have them sent again instead."""
        kept_tokens = await self._thread.run(self._forget)
        retry = is_out_of_memory(error) and (cached or kept_tokens > 0)
        if retry:
            self._most_kept = kept_tokens // 2
            self._warned_of_overflow = True  # Raising cache_tokens would not help.
            log.warning(f"Out of memory while sampling. At most {self._most_kept} tokens now stay cached.")
        elif is_out_of_memory(error):
            error = RunError("Out of memory while sampling. Lower rollout.embedded.cache_tokens.")
        for _, future in self._taken:
            if future.done():
                continue
            if retry:
                future.set_result(NOTHING)  # `generate` asks for the rest, as after an interruption.
            else:
                future.set_exception(error)

    def _forget(self) -> int:
        """Empty the prefix cache, and return the number of tokens that it had."""
        self._store_first_turns = None
        if not self._kept:
            return 0
        tokens = self._kept.size
        self._kept.clear()
        return tokens

    def _load(self, weights: Path, version: int) -> None:
        """Replace the model or its adapter."""
        self._forget()
        device, dtype = self._hardware.device, self._hardware.dtype
        if (weights / ADAPTER_CONFIG).exists():
            import peft

            if self._model is None:
                adapted: Any = peft.PeftModel.from_pretrained(load_model(self._base, dtype), weights)
                self._adapted, self._model = adapted.to(device), adapted.get_base_model()
            peft.set_peft_model_state_dict(self._adapted, peft.load_peft_weights(str(weights), "cpu"))
        else:
            self._model = None
            options: dict[str, Any] = {"attn_implementation": HOOK} if self._decoder is SharedDecoder else {}
            self._model = load_model(weights, dtype, **options).to(device)
        self._ready(version)

    @torch.no_grad()
    def _copy(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Overwrite the model's weights."""
        self._forget()
        if self._model is None:
            self._model = load_model(self._base, self._hardware.dtype).to(self._hardware.device)
        own = dict(self._model.named_parameters())
        for name, weight in weights.items():
            own[name].copy_(weight)
        self._ready(version)

    def _ready(self, version: int) -> None:
        """Go on with new weights. The first model is probed, and later ones follow it."""
        if not self._decoder:
            with fast_linears(self._model):
                self._decoder = choose_decoder(self._model)
                self._kept = choose_prefix_cache(self._model, self._decoder)
        self._version = version
        self._interrupted = False

    @torch.inference_mode()
    def _decode(self, taken: Waiting, round: Round, cached: bool) -> None:
        """Decode a round, batch by batch, with or without the prefix cache."""
        requests = [request for request, _ in taken]
        mix = self._decoder is SharedDecoder
        batches = plan_batches(requests, self._config.cache_tokens, mix_prompts=mix)
        kept = self._kept if cached else None
        if kept:
            prompts = (requests[i].prompt for batch in batches for i in batch)
            kept.start_round(round, [np.asarray(prompt) for prompt, _ in groupby(prompts)])
            if self._store_first_turns:
                self._store_first_turns()
        elif round.oldest_needed == round.number:
            self._forget()  # All earlier episodes have ended, such as those of an evaluation.
        with fast_linears(self._model):
            for batch in batches:
                self._store_first_turns = None  # The next batch needs its memory.
                self._decode_batch([taken[i] for i in batch], kept)
        if kept and kept.overflowed and not self._warned_of_overflow:
            self._warned_of_overflow = True
            log.warning(
                f"The running episodes have more than rollout.embedded.cache_tokens={round.limit} tokens, "
                "so each turn reads a part of them again. Raise it if there is memory."
            )

    def _decode_batch(self, taken: Waiting, kept: PrefixCache | None) -> None:
        """Decode one batch, answering each request as it ends."""
        assert self._decoder, "load comes before generate"
        requests = [request for request, _ in taken]
        futures = [future for _, future in taken]
        if self._interrupted or all(future.done() for future in futures):
            for future in futures:
                _answer(future, NOTHING)
            return
        longest = max(request.max_tokens for request in requests)
        decoder = self._decoder(self._model, [request.prompt for request in requests], longest, kept)
        replies: list[list[int]] = [[] for _ in requests]
        for i, ids, logprobs in decode(decoder, requests, lambda i: self._interrupted or futures[i].done()):
            replies[i] = ids.copy()  # The caller may change its list.
            if not self._interrupted:
                self._answered.add(requests[i].route)
            _answer(futures[i], Completion(ids, logprobs, [self._version] * len(ids)))
        if self._interrupted:
            return
        if kept:
            decoder.store(kept, replies)
        elif self._decoder is SharedDecoder:
            self._store_first_turns = partial(decoder.store, self._kept, replies)


def _answer(future: asyncio.Future[Completion], completion: Completion) -> None:
    """Answer a request from the engine's thread, unless its caller has left."""
    future.get_loop().call_soon_threadsafe(lambda: future.done() or future.set_result(completion))
