"""Answer a request from an engine: render it to token ids, sample, and parse the reply.

No token is ever constrained, so the trainer can reproduce the probability of every one. A required tool
call is therefore started in the prompt, and a response format is asked for in words.
"""

import json
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from weakref import WeakKeyDictionary

from rlvr.content import joined
from rlvr.engines.base import NOTHING, Completion, Engine, Request, Route
from rlvr.errors import first_line
from rlvr.experts import NO_EXPERTS, RoutedExperts
from rlvr.image_files import ImageError
from rlvr.images import PlacedImage
from rlvr.models.chat import ChatFormat
from rlvr.rollout.completions import CompletionRequest
from rlvr.rollout.continuations import TextEncoder, text_after
from rlvr.rollout.encoder import PromptEncoder
from rlvr.rollout.group_experts import GroupExperts
from rlvr.rollout.history import Prompt
from rlvr.rollout.prefill import Prefill
from rlvr.rollout.protocol import Answer, ChatRequest, PolicyRequest, RequestError
from rlvr.rollout.replies import Parser, read_reply
from rlvr.rollout.round_trip import RoundTrip
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, calling_agent, tightest_limit
from rlvr.tokens import TokenArray, as_field
from rlvr.types import Call, Message, Tool, arrays_of, keep_experts
from rlvr.utils.concurrency import all_of

FIRST_CHUNK_TOKENS = 64
"""With stop strings, so many tokens are sampled before the first search. Then the reply doubles each time."""


@dataclass(frozen=True)
class _Rendered:
    """A chat request as token ids."""

    prompt: Prompt
    new_ids: TokenArray
    """The ids of the prompt's new text."""
    prefill: Prefill | None
    """The start that the agent gave the reply, if it gave one."""
    prefill_ids: TokenArray
    """The ids of that start, or of the one that `tool_choice` gives."""

    @property
    def ids(self) -> TokenArray:
        """All that the engine is given."""
        return self.prompt.known_ids + self.new_ids + self.prefill_ids


@dataclass(frozen=True)
class _Sampled:
    """What the engine sampled for one call."""

    request: Request
    completion: Completion
    stop: str | None
    """The stop string that ended it, if one did."""
    start: float
    experts: RoutedExperts
    """Those of the whole prompt and reply, if the request asked for any."""


class Sampler:
    """The gateway backend for training. The engine sees only token ids, and the agent only messages.

    Args:
        engine: Samples the tokens.
        chat: The policy's chat template and tokenizer.
        parser: The user's `model.reply_parser`, if there is one.
    """

    def __init__(self, engine: Engine, chat: ChatFormat, parser: Parser | None = None) -> None:
        self._engine = engine
        self._chat = chat
        self._parser = parser
        self._encoder = PromptEncoder(chat)
        self._round_trip = RoundTrip(chat, parser)
        self._round_trip.check_replies()
        self._text_encoder = TextEncoder(chat, self._encoder)
        self._token_text = cache(self._decode_token)
        self._any_text = TokenArray.of(chat.encode("a"))
        # A route stands for a group. The keys are weak, since nobody says when a group has ended.
        self._group_experts: WeakKeyDictionary[Route, GroupExperts] = WeakKeyDictionary()

    def expect(self, *, first: bool) -> Callable[[], None]:
        """Tell the engine that a request may come. Call the result when it does, or if none will."""
        return self._engine.expect(first=first)

    async def close(self) -> None:
        """Close the engine, and end the tokenizer's thread."""
        self._encoder.close()
        await self._engine.close()

    async def answer(
        self, session: EpisodeSession, request: ChatRequest, max_tokens: int | None
    ) -> list[Answer]:
        """Sample the replies. `max_tokens` is the limit of the request and the episode, if they have one."""
        start = time.time()
        # Before anything is awaited, so that parallel calls are numbered as they came.
        seeds = session.take_seeds(request.calls)
        rendered = await self._encode(session, request)
        images = self._chat.placed_images(rendered.prompt.text, rendered.ids)
        requests = [self._engine_request(session, rendered.ids, seed, max_tokens, images) for seed in seeds]
        all_sampled = await self._sample(session, requests, request.stops, start)
        return [self._read(session, request, rendered, sampled) for sampled in all_sampled]

    async def complete(
        self, session: EpisodeSession, request: CompletionRequest, max_tokens: int | None
    ) -> list[Answer]:
        """Sample what follows some plain prompts."""
        start = time.time()
        seeds = session.take_seeds(request.calls)
        prompts = []
        requests = []
        for prompt in request.prompt:
            ids, messages = await self._text_encoder.plain_prompt(session.continuations, prompt)
            for _ in range(request.choices):
                prompts.append((prompt, messages))
                requests.append(self._engine_request(session, ids, seeds[len(requests)], max_tokens))

        all_sampled = await self._sample(session, requests, request.stops, start)
        session.parse_error = ""
        answers = []
        for (prompt, messages), sampled in zip(prompts, all_sampled, strict=True):
            text = text_after(self._chat, sampled.request.prompt, sampled.completion.ids)
            shown = text.partition(sampled.stop)[0] if sampled.stop else text
            reply = {"role": "assistant", "content": shown}
            call = self._call(request, sampled, messages, text, reply, [])
            if isinstance(prompt, str):
                session.continuations.add("", prompt + text, self._without_stop(call), call)
            answers.append(self._as_answer(request, call, reply, sampled.stop))
        return answers

    async def count_tokens(self, session: EpisodeSession, request: ChatRequest) -> int:
        """Return the length of the prompt that `answer` would give the engine."""
        rendered = await self._encode(session, request)
        return len(rendered.ids)

    def _read(
        self, session: EpisodeSession, request: ChatRequest, rendered: _Rendered, sampled: _Sampled
    ) -> Answer:
        """Parse a reply, and remember it for the prompts that will go on from it."""
        chat = self._chat
        prompt = rendered.prompt
        new_ids = rendered.new_ids
        prefill_ids = rendered.prefill_ids.tolist()
        completion = sampled.completion

        text = chat.decode(prefill_ids + completion.ids)
        if sampled.stop:  # The stop string is trained on, but the agent is not shown it.
            shown_ids = prefill_ids + self._ids_before(sampled.stop, completion.ids)
            shown_text = chat.decode(shown_ids)
        else:
            shown_ids = prefill_ids + completion.ids
            shown_text = text

        tools = [] if request.tool_choice == "none" else prompt.tools
        seed = sampled.request.seed
        reply, session.parse_error = read_reply(
            chat, self._parser, new_ids, shown_ids, tools, seed, shown_text
        )
        too_many_calls = request.parallel_tool_calls is False and len(reply.get("tool_calls", [])) > 1
        if too_many_calls:
            del reply["tool_calls"][1:]

        whole_text = chat.tagged(chat.opened(new_ids) + text)
        call = self._call(request, sampled, prompt.messages, whole_text, reply, prompt.tools)
        rendered_ids = prompt.known_ids + new_ids
        # A server would take a sampled placeholder for the place of a later turn's image.
        shown_whole = not sampled.stop and not too_many_calls and not chat.has_placeholder(shown_ids)
        session.history.add(prompt, rendered_ids, call, shown_whole=shown_whole)
        session.continuations.add(prompt.text, text, self._without_stop(call)[len(rendered_ids) :], call)

        message = rendered.prefill.rest_of(reply) if rendered.prefill else reply
        return self._as_answer(request, call, message, sampled.stop)

    def _call(
        self,
        request: PolicyRequest,
        sampled: _Sampled,
        messages: list[Message],
        text: str,
        reply: Message,
        tools: list[Tool],
    ) -> Call:
        """Return the record of what was sampled."""
        completion = sampled.completion
        call = Call(
            messages=messages,
            text=text,
            prompt_ids=as_field(sampled.request.prompt),
            sampled_ids=completion.ids,
            logprobs=completion.logprobs,
            versions=completion.versions,
            truncated=not sampled.stop and completion.ids[-1] not in self._chat.stop_ids,
            reply=reply,
            tools=tools,
            agent=calling_agent.get() or request.model,
            start=sampled.start,
            end=time.time(),
            images=sampled.request.images,
        )
        keep_experts(call, sampled.experts)
        return call

    def _as_answer(self, request: PolicyRequest, call: Call, message: Message, stop: str | None) -> Answer:
        """Return a call with what the agent is told of it."""
        arrays = arrays_of(call)
        tokens = list(map(self._token_text, arrays.sampled_ids)) if request.wants_logprobs else None
        return Answer(call, message, len(arrays.prompt_ids), len(arrays.sampled_ids), stop, tokens)

    def _decode_token(self, token: int) -> str:
        """Return the text that a token has in the middle of a reply."""
        return text_after(self._chat, self._any_text, [token], special=True)

    def _without_stop(self, call: Call) -> TokenArray:
        """Return all of a call's ids but its stop token, which its text lacks too."""
        arrays = arrays_of(call)
        ids = arrays.prompt_ids + arrays.sampled_ids
        return ids[:-1] if ids[-1] in self._chat.stop_ids else ids

    async def _encode(self, session: EpisodeSession, request: ChatRequest) -> _Rendered:
        """Render a request and tokenize what is new, or refuse the request if the template does."""
        if request.tools:
            self._round_trip.check_calls(request.schemas)
        messages = _with_response_format(request)
        prefill = Prefill.of(self._chat, messages.pop()) if request.is_prefilled else None
        try:
            prompt = session.history.prompt(self._chat, messages, request.schemas)
            start = prefill.text(self._chat) if prefill else ""
        except ImageError as error:
            raise RequestError(str(error), "invalid_image") from error
        except Exception as error:
            raise RequestError(f"The chat template refused the messages ({first_line(error)}).") from error

        forced_call = self._prefill(request, prompt)
        if prefill and forced_call:
            raise RequestError("tool_choice and a prefill would both start the reply. Send only one of them.")
        start += forced_call

        try:
            new_ids = await self._encoder.new_ids(prompt)
        except ImageError as error:
            raise RequestError(str(error), "invalid_image") from error
        written = session.continuations.find(prompt.text, start) if prefill else None
        return _Rendered(prompt, new_ids, prefill, await self._text_encoder.ids(start, written))

    def _prefill(self, request: ChatRequest, prompt: Prompt) -> str:
        """Return the text with which `tool_choice` makes the reply start. It is prompt, and not trained."""
        choice = request.tool_choice
        if not request.tools or choice in (None, "auto", "none"):
            return ""
        opening = self._chat.thinking_closed(prompt.text) + self._chat.call_opening
        if choice == "required":
            return opening
        return opening + choice.function.name

    def _engine_request(
        self,
        session: EpisodeSession,
        prompt_ids: TokenArray,
        seed: int,
        max_tokens: int | None,
        images: tuple[PlacedImage, ...] = (),
    ) -> Request:
        """Return what to ask the engine for, or end the episode if its prompt is too long."""
        chat = self._chat
        if len(prompt_ids) > chat.max_prompt_tokens:
            reason = f"the prompt has {len(prompt_ids)} tokens, and the limit is {chat.max_prompt_tokens}"
            raise EpisodeEnd("prompt_too_long", reason)

        experts_from = None
        if session.sampling.records_experts:
            group_experts = self._group_experts.setdefault(session.route, GroupExperts())
            experts_from = len(group_experts.known(prompt_ids))

        max_new_tokens = session.sampling.max_new_tokens or chat.max_new_tokens
        context_left = chat.context - len(prompt_ids)
        return Request(
            prompt_ids=as_field(prompt_ids),
            max_tokens=tightest_limit(max_new_tokens, context_left, max_tokens),
            temperature=session.sampling.temperature,
            seed=seed,
            stop_ids=chat.stop_ids,
            route=session.route,
            top_p=session.sampling.top_p,
            experts_from=experts_from,
            images=images,
        )

    async def _sample(
        self, session: EpisodeSession, requests: list[Request], stops: list[str], start: float
    ) -> list[_Sampled]:
        """Sample all of a request's calls at once, and return them in order."""

        async def sample(request: Request) -> _Sampled:
            session.release_engine()
            completion, stop = await self._generate(request, stops)
            experts = NO_EXPERTS
            if request.experts_from is not None:
                experts = self._group_experts[request.route].add(request, completion)
            return _Sampled(request, completion, stop, start, experts)

        if len(requests) == 1:  # This spares the usual request a task.
            return [await sample(requests[0])]
        return await all_of(map(sample, requests))

    async def _generate(self, request: Request, stops: list[str]) -> tuple[Completion, str | None]:
        """Sample until the reply ends, or up to the token that completes a stop string.

        Engines know only ids, so with stop strings the reply is sampled in chunks and searched here.

        Returns:
            The completion, and the stop string, which is None if there was none.
        """
        if not stops:
            return await self._engine.generate(request), None

        completion = NOTHING
        while self._first_stop(completion.ids, stops) is None:
            sampled = len(completion.ids)
            has_stop_token = sampled > 0 and completion.ids[-1] in request.stop_ids
            if has_stop_token or sampled == request.max_tokens:
                return completion, None
            chunk_tokens = min(max(FIRST_CHUNK_TOKENS, sampled), request.max_tokens - sampled)
            completion += await self._engine.generate(
                replace(request.after(completion), max_tokens=chunk_tokens)
            )

        def has_stop_string(length: int) -> bool:
            return self._first_stop(completion.ids[:length], stops) is not None

        # The last chunk went past the stop string. Keep the shortest prefix that holds it.
        end = bisect_left(range(len(completion.ids)), True, key=has_stop_string)
        kept = completion.first(end)
        return kept, self._first_stop(kept.ids, stops)

    def _first_stop(self, ids: list[int], stops: list[str]) -> str | None:
        """Return the first stop string in the text of some ids, or None if it has none."""
        text = self._chat.decode(ids)
        return min((stop for stop in stops if stop in text), key=text.index, default=None)

    def _ids_before(self, stop: str, ids: list[int]) -> list[int]:
        """Return a reply's ids up to its stop string. Only a token that this starts in is tokenized anew."""
        chat = self._chat
        shown = chat.decode(ids).partition(stop)[0]
        while not shown.startswith(chat.decode(ids)):
            ids = ids[:-1]
        return ids + chat.encode(shown.removeprefix(chat.decode(ids)), literal=False)


def _with_response_format(request: ChatRequest) -> list[Message]:
    """Return a request's messages. If it wants JSON, the first message asks for that."""
    messages = request.plain_messages()
    if not request.response_format or not request.wants_json:
        return messages

    instruction = "Give your final answer as one JSON object and nothing else."
    schema = request.response_format.json_schema.get("schema")
    if schema:
        instruction += f" It must follow this schema:\n{json.dumps(schema, ensure_ascii=False)}"

    first = messages[0]  # Later requests share it, so it is copied.
    content = joined([first["content"], instruction], "\n\n")
    messages[0] = first | {"content": content.lstrip() if isinstance(content, str) else content}
    return messages
