"""The engine that needs no server: batched decoding with transformers, in a thread of the driver.

Its results do not depend on the order in which requests arrive. A sequence's neighbours in a batch change
its logits in the last bits, so the engine starts only when no announced request is missing, and then plans
its batches from the whole set. The requests that it takes at once are a *round*.

Nor do they depend on earlier rollouts, which a resumed run would not know. A cached prefix also changes the
last bits, so a round of first turns never reads from the prefix cache.

The model and the prefix cache are used only in the engine's thread, one job at a time. The queue and the
futures belong to the event loop.
"""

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
from rlvr.engines.decoder_probes import choose_decoder, choose_prefix_cache
from rlvr.engines.decoders import Decoder, keys_of
from rlvr.engines.few_rows import fast_linears
from rlvr.engines.prefix_cache import PrefixCache, Round
from rlvr.engines.recording_decoder import RecordingDecoder
from rlvr.engines.sampling import decode, plan_batches
from rlvr.engines.shared_decoder import SharedDecoder
from rlvr.errors import RunError
from rlvr.experts import NO_EXPERTS
from rlvr.models.attention_hook import HOOK, set_attention
from rlvr.models.hardware import Hardware, is_out_of_memory
from rlvr.models.image_processor import ImageProcessor
from rlvr.models.loading import ADAPTER_CONFIG, load_model, tower_modules
from rlvr.models.tower import Tower
from rlvr.models.vision_families import Vision
from rlvr.utils.torch_thread import TorchThread

log = logging.getLogger(__name__)

FIRST_TURN_WAIT = 30.0
"""The most seconds that a round waits, without any news, for an episode's first request."""
LATER_TURN_WAIT = 2.0
"""The same for a later request. It is short, so that one slow tool does not hold up every other episode."""

Waiting = list[tuple[Request, asyncio.Future[Completion]]]
"""Requests, each with the future that gets its completion."""


class EmbeddedEngine(Engine):
    """An engine that decodes in the driver's process, with its own copy of the weights.

    Between rounds it keeps keys and values in a prefix cache, until the weights change.

    Args:
        base: The starting model's folder. Adapters and copied weights are laid over it.
        hardware: The device and the compute type.
        config: The limit on the tokens in memory.
        vision: How the model sees images, if it does.
    """

    def __init__(
        self, base: Path, hardware: Hardware, config: EmbeddedConfig, vision: Vision | None = None
    ) -> None:
        self._base = base
        self._hardware = hardware
        self._config = config
        self._vision = vision
        self._thread = TorchThread("engine")

        self._model: Any = None
        self._peft_model: Any = None
        """With LoRA, the wrapper around `_model` through which each adapter is loaded."""
        self._processor: ImageProcessor | None = None
        self._tower: Tower | None = None
        self._decoder_class: type[Decoder] | None = None
        self._version = -1
        self._interrupted = False
        """Tells the thread to stop decoding at the next token, because a load or `close` waits for it."""

        self._queue: Waiting = []
        """The requests for the next round."""
        self._in_round: Waiting = []
        """The requests of the current round."""
        self._round_number = 0
        self._rounds_task: asyncio.Task[None] | None = None
        self._announced: dict[object, float] = {}
        """For each request that is announced and has not come, the seconds to wait for it."""
        self._announcement_ended = asyncio.Event()

        self._prefix_cache: PrefixCache | None = None
        self._prefix_cache_limit = config.cache_tokens
        """The most tokens to keep in it. Running out of memory lowers this."""
        self._warned_of_overflow = False
        self._store_first_turns: Callable[[], None] | None = None
        """Copies the last batch of first turns into the prefix cache.

        It is called only when a second turn comes, so single-turn runs never pay for the copy.
        """
        self._answered_routes: WeakSet[Route] = WeakSet()
        """The routes that have had a whole reply. A request on one of them counts as a later turn."""
        self._between_turns: dict[object, int] = {}
        """For each episode that may make another request, the round of its last one."""

    async def load(self, weights: Path, version: int) -> None:
        """Load a model or an adapter from a folder, as soon as the current batch has its next token."""
        self._interrupted = True
        await self._thread.run(self._load, weights, version)

    async def copy(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Like `load`, but from tensors by parameter name. Parameters that are left out keep their values."""
        self._interrupted = True
        await self._thread.run(self._copy, weights, version)

    def expect(self, *, first: bool = True) -> Callable[[], None]:
        """Hold the next round back until the returned function is called, or the wait runs out."""
        ticket = object()
        if first:
            self._announced[ticket] = FIRST_TURN_WAIT
        else:
            self._announced[ticket] = LATER_TURN_WAIT
            self._between_turns[ticket] = self._round_number

        def arrived() -> None:
            self._announced.pop(ticket, None)
            self._between_turns.pop(ticket, None)
            self._announcement_ended.set()

        return arrived

    async def sleep(self) -> None:
        """Free the prefix cache before an update, unless episodes go on beside it, as with staleness."""
        has_requests = any(not future.done() for _, future in self._queue + self._in_round)
        if has_requests or self._between_turns:
            return
        await self._thread.run(self._clear_prefix_cache)
        if self._hardware.device.type == "cuda":
            await self._thread.run(torch.cuda.empty_cache)  # The trainer's ranks may be other processes.

    async def close(self) -> None:
        """Abandon the current batch at its next token, and end the thread."""
        self._interrupted = True
        if self._rounds_task:
            self._rounds_task.cancel()
        self._thread.close()
        self._clear_prefix_cache()
        self._model = None
        self._tower = None

    # These run on the event loop.

    async def _sample(self, request: Request) -> Completion:
        """Queue a request for the next round, and wait for its completion."""
        future = asyncio.get_running_loop().create_future()
        self._queue.append((request, future))
        if self._rounds_task is None or self._rounds_task.done():
            self._rounds_task = asyncio.create_task(self._run_rounds())
        return await future

    async def _run_rounds(self) -> None:
        """Decode round after round, until the queue is empty."""
        while self._queue:
            await self._wait_for_announced_requests()
            self._in_round = self._queue
            self._queue = []
            self._round_number += 1

            oldest_needed = min(self._between_turns.values(), default=self._round_number)
            round = Round(self._round_number, self._prefix_cache_limit, oldest_needed)
            use_cache = self._should_use_prefix_cache()
            try:
                await self._thread.run(self._decode, self._in_round, round, use_cache)
            except Exception as error:
                await self._recover(error, use_cache)
            self._in_round = []

    async def _wait_for_announced_requests(self) -> None:
        """Wait until all announced requests have come or been withdrawn, or none has for too long."""
        await asyncio.sleep(0)  # The last round's callers get a turn, to announce their next requests.
        while self._announced:
            self._announcement_ended.clear()
            try:
                await asyncio.wait_for(self._announcement_ended.wait(), max(self._announced.values()))
            except TimeoutError:
                self._announced.clear()  # They join a later round, and are not waited for again.

    def _should_use_prefix_cache(self) -> bool:
        """Tell whether the current round has a later turn, and there is a cache to serve it from."""
        if self._prefix_cache is None or self._prefix_cache_limit <= 0:
            return False
        return any(request.route in self._answered_routes for request, _ in self._in_round)

    async def _recover(self, error: Exception, used_cache: bool) -> None:
        """Fail the round's requests. If the prefix cache took their memory, have them sent again instead."""
        cached_tokens = await self._thread.run(self._clear_prefix_cache)
        retry = is_out_of_memory(error) and (used_cache or cached_tokens > 0)
        if retry:
            # The limit halves each time, so the retries end, at worst with a round that has no cache.
            self._prefix_cache_limit = cached_tokens // 2
            self._warned_of_overflow = True  # That warning says to raise cache_tokens, which would not help.
            log.warning(
                f"Out of memory while sampling. At most {self._prefix_cache_limit} tokens now stay cached."
            )
        elif is_out_of_memory(error):
            error = RunError("Out of memory while sampling. Lower rollout.embedded.cache_tokens.")

        for _, future in self._in_round:
            if future.done():
                continue
            if retry:
                future.set_result(NOTHING)  # `generate` asks for the rest, as after an interruption.
            else:
                future.set_exception(error)

    # These run in the engine's thread.

    def _clear_prefix_cache(self) -> int:
        """Empty the prefix cache, and return the number of tokens that it had."""
        self._store_first_turns = None
        if not self._prefix_cache:
            return 0
        tokens = self._prefix_cache.size
        self._prefix_cache.clear()
        return tokens

    def _load(self, weights: Path, version: int) -> None:
        """Replace the model, or its adapter, with the one in a folder."""
        self._clear_prefix_cache()
        if (weights / ADAPTER_CONFIG).exists():
            self._load_adapter(weights)
        else:
            self._load_whole_model(weights)
        self._resume(version)

    def _load_adapter(self, folder: Path) -> None:
        """Load a LoRA adapter. The base model is loaded only the first time."""
        import peft  # It is slow to import, and only LoRA needs it.

        if self._model is None:
            base_model = self._read_model(self._base)
            peft_model: Any = peft.PeftModel.from_pretrained(base_model, folder)
            self._peft_model = peft_model.to(self._hardware.device)
            self._model = peft_model.get_base_model()  # peft has put the adapter into its layers.
        peft.set_peft_model_state_dict(self._peft_model, peft.load_peft_weights(str(folder), "cpu"))

    def _load_whole_model(self, folder: Path) -> None:
        """Load a model anew."""
        self._model = None  # The old one goes first, so that there are never two in memory.
        self._tower = None
        self._model = self._read_model(folder).to(self._hardware.device)
        if self._decoder_class is SharedDecoder:  # The probe switched the first model to the hook.
            set_attention(self._model, HOOK)

    def _read_model(self, folder: Path) -> Any:
        """Load a model on the CPU, and make its `_tower` if it sees images."""
        model = load_model(folder, self._hardware.dtype, images=bool(self._vision))
        if self._vision:
            self._processor = self._processor or ImageProcessor(self._base, self._vision)
            self._tower = Tower(model, self._processor, frozen=True)
        return model

    @torch.no_grad()
    def _copy(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Overwrite the model's parameters in place."""
        self._clear_prefix_cache()
        if self._model is None:
            self._model = self._read_model(self._base).to(self._hardware.device)
        parameters = dict(self._model.named_parameters())
        for name, weight in weights.items():
            parameters[name].copy_(weight)
        if self._tower and any(name.startswith(tuple(tower_modules(self._model))) for name in weights):
            self._tower.forget()
        self._resume(version)

    def _resume(self, version: int) -> None:
        """Let decoding go on, with new weights. Only the first are probed: the architecture stays."""
        if not self._decoder_class:
            with fast_linears(self._model):  # The probes must try the layers that decoding will use.
                self._decoder_class = choose_decoder(self._model)
                self._prefix_cache = choose_prefix_cache(self._model, self._decoder_class)
        self._version = version
        self._interrupted = False

    @torch.inference_mode()
    def _decode(self, waiting: Waiting, round: Round, use_cache: bool) -> None:
        """Decode a round, batch by batch, with or without the prefix cache."""
        requests = [request for request, _ in waiting]
        mix_prompts = self._decoder_class is SharedDecoder
        batches = plan_batches(requests, self._config.cache_tokens, mix_prompts=mix_prompts)

        prefix_cache = self._prefix_cache if use_cache else None
        if prefix_cache:
            prefix_cache.start_round(round, _distinct_prompts(requests, batches))
            if self._store_first_turns:
                self._store_first_turns()
        elif round.oldest_needed == round.number:
            self._clear_prefix_cache()  # All earlier episodes have ended, such as those of an evaluation.

        with fast_linears(self._model):
            for batch in batches:
                # That function holds all keys and values of the last batch, and this one needs the memory.
                self._store_first_turns = None
                self._decode_batch([waiting[index] for index in batch], prefix_cache)

        if prefix_cache and prefix_cache.overflowed and not self._warned_of_overflow:
            self._warned_of_overflow = True
            log.warning(
                f"The running episodes have more than rollout.embedded.cache_tokens={round.limit} tokens, "
                "so each turn reads a part of them again. Raise it if there is memory."
            )

    def _decode_batch(self, batch: Waiting, prefix_cache: PrefixCache | None) -> None:
        """Decode one batch, and answer each request as soon as it ends."""
        assert self._decoder_class, "load comes before generate"
        requests = [request for request, _ in batch]
        futures = [future for _, future in batch]

        def abandoned(index: int) -> bool:
            """Tell whether new weights are waiting, or a request's caller has left."""
            return self._interrupted or futures[index].done()

        if all(abandoned(index) for index in range(len(batch))):
            for future in futures:
                _answer(future, NOTHING)
            return

        prompts = [keys_of(request) for request in requests]
        max_tokens = max(request.max_tokens for request in requests)
        max_cached = [request.max_cached for request in requests]
        tower = self._tower if any(request.images for request in requests) else None
        decoder = self._decoder_class(self._model, prompts, max_tokens, prefix_cache, max_cached, tower)
        recording = None
        if any(request.experts_from is not None for request in requests):
            recording = RecordingDecoder(decoder, self._model, requests)

        replies: list[list[int]] = [[] for _ in requests]
        for index, ids, logprobs in decode(recording or decoder, requests, abandoned):
            replies[index] = ids.copy()  # The caller may change its list.
            if not self._interrupted:
                self._answered_routes.add(requests[index].route)
            experts = recording.experts(index) if recording else NO_EXPERTS
            _answer(futures[index], Completion(ids, logprobs, [self._version] * len(ids), experts))

        if self._interrupted:  # These keys and values are about to be stale.
            return
        if prefix_cache:
            decoder.store(prefix_cache, replies)
        elif self._decoder_class is SharedDecoder:
            self._store_first_turns = partial(decoder.store, self._prefix_cache, replies)


def _distinct_prompts(requests: list[Request], batches: list[list[int]]) -> list[np.ndarray]:
    """Return each prompt of a round once. In the order of the batches, equal prompts are side by side."""
    prompts = []
    for batch in batches:
        prompts += [keys_of(requests[index]) for index in batch]
    return [np.asarray(prompt) for prompt, _ in groupby(prompts)]


def _answer(future: asyncio.Future[Completion], completion: Completion) -> None:
    """Answer a request from the engine's thread, unless its caller has left."""

    def set_result() -> None:
        if not future.done():
            future.set_result(completion)

    future.get_loop().call_soon_threadsafe(set_result)
