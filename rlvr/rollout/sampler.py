"""Answer a chat request from an engine: render it to token ids, sample, and parse the reply.

No token is ever constrained, so the trainer can reproduce the probability of every one. A required tool
call is therefore started in the prompt, and a response format is asked for in words.
"""

import json
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from rlvr.engines.base import NOTHING, Completion, Engine, Request
from rlvr.errors import first_line
from rlvr.models.chat import ChatFormat
from rlvr.rollout.encoder import PromptEncoder
from rlvr.rollout.history import Prompt
from rlvr.rollout.protocol import ChatRequest, RequestError
from rlvr.rollout.replies import Parser, read_reply
from rlvr.rollout.round_trip import RoundTrip
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, calling_agent, tightest_limit
from rlvr.tokens import TokenArray, as_field
from rlvr.types import Call, Message, derive_seed

FIRST_CHUNK_TOKENS = 64
"""With stop strings, so many tokens are sampled before the first search. Then the reply doubles each time."""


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

    def expect(self, *, first: bool) -> Callable[[], None]:
        """Tell the engine that a request may come. Call the result when it does, or if none will."""
        return self._engine.expect(first=first)

    async def close(self) -> None:
        """Close the engine, and end the tokenizer's thread."""
        self._encoder.close()
        await self._engine.close()

    async def answer(self, session: EpisodeSession, request: ChatRequest, max_tokens: int | None) -> Call:
        """Sample a reply. `max_tokens` is the limit of the request and the episode, if they have one."""
        chat = self._chat
        start = time.time()
        if request.tools:
            self._round_trip.check_calls(request.schemas)
        prompt = self._render(session, request)
        prefill_ids = chat.encode(self._prefill(request, prompt), literal=False)
        seed = derive_seed(session.seed, session.requests)
        session.requests += 1  # Before anything is awaited, so that parallel calls are numbered as they came.

        new_ids = await self._encoder.new_ids(prompt)
        rendered_ids = prompt.known_ids + new_ids
        prompt_ids = rendered_ids + prefill_ids
        engine_request = self._engine_request(session, prompt_ids, seed, max_tokens)
        session.release_engine()
        completion, text_before_stop = await self._generate(engine_request, request.stops)

        text = chat.decode(prefill_ids + completion.ids)
        hit_stop_string = text_before_stop is not None
        if hit_stop_string:  # The stop string is trained on, but the agent is not shown it.
            shown_ids = prefill_ids + chat.encode(text_before_stop, literal=False)
            shown_text = chat.decode(shown_ids)
        else:
            shown_ids = prefill_ids + completion.ids
            shown_text = text

        tools = [] if request.tool_choice == "none" else prompt.tools
        reply, session.parse_error = read_reply(
            chat, self._parser, new_ids, shown_ids, tools, seed, shown_text
        )
        too_many_calls = request.parallel_tool_calls is False and len(reply.get("tool_calls", [])) > 1
        if too_many_calls:
            del reply["tool_calls"][1:]

        call = Call(
            messages=prompt.messages,
            text=chat.tagged(chat.opened(new_ids) + text),
            prompt_ids=as_field(prompt_ids),
            sampled_ids=completion.ids,
            logprobs=completion.logprobs,
            versions=completion.versions,
            truncated=not hit_stop_string and completion.ids[-1] not in chat.stop_ids,
            reply=reply,
            tools=prompt.tools,
            agent=calling_agent.get() or request.model,
            start=start,
            end=time.time(),
        )
        session.history.add(
            prompt, rendered_ids, call, shown_whole=not hit_stop_string and not too_many_calls
        )
        return call

    def _prefill(self, request: ChatRequest, prompt: Prompt) -> str:
        """Return the text with which `tool_choice` makes the reply start. It is prompt, and not trained."""
        choice = request.tool_choice
        if not request.tools or choice in (None, "auto", "none"):
            return ""
        opening = self._chat.thinking_closed(prompt.text) + self._chat.call_opening
        if choice == "required":
            return opening
        return opening + choice.function.name

    def _render(self, session: EpisodeSession, request: ChatRequest) -> Prompt:
        """Apply the chat template to a request, or refuse the request if the template does."""
        try:
            return session.history.prompt(self._chat, _with_response_format(request), request.schemas)
        except Exception as error:
            raise RequestError(f"The chat template refused the messages ({first_line(error)}).") from error

    def _engine_request(
        self, session: EpisodeSession, prompt_ids: TokenArray, seed: int, max_tokens: int | None
    ) -> Request:
        """Return what to ask the engine for, or end the episode if its prompt is too long."""
        chat = self._chat
        if len(prompt_ids) > chat.max_prompt_tokens:
            reason = f"the prompt has {len(prompt_ids)} tokens, and the limit is {chat.max_prompt_tokens}"
            raise EpisodeEnd("prompt_too_long", reason)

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
        )

    async def _generate(self, request: Request, stops: list[str]) -> tuple[Completion, str | None]:
        """Sample until the reply ends, or up to the token that completes a stop string.

        Engines know only ids, so with stop strings the reply is sampled in chunks and searched here.

        Returns:
            The completion, and the text before the stop string, which is None if there was none.
        """
        if not stops:
            return await self._engine.generate(request), None

        completion = NOTHING
        while self._text_before_stop(completion.ids, stops) is None:
            sampled = len(completion.ids)
            has_stop_token = sampled > 0 and completion.ids[-1] in request.stop_ids
            if has_stop_token or sampled == request.max_tokens:
                return completion, None
            chunk_tokens = min(max(FIRST_CHUNK_TOKENS, sampled), request.max_tokens - sampled)
            completion += await self._engine.generate(
                replace(request.after(completion), max_tokens=chunk_tokens)
            )

        def has_stop_string(length: int) -> bool:
            return self._text_before_stop(completion.ids[:length], stops) is not None

        # The last chunk went past the stop string. Keep the shortest prefix that holds it.
        end = bisect_left(range(len(completion.ids)), True, key=has_stop_string)
        kept = Completion(completion.ids[:end], completion.logprobs[:end], completion.versions[:end])
        return kept, self._text_before_stop(kept.ids, stops)

    def _text_before_stop(self, ids: list[int], stops: list[str]) -> str | None:
        """Return the text of some ids up to the first stop string in it, or None if it has none."""
        text = self._chat.decode(ids)
        offsets = [text.index(stop) for stop in stops if stop in text]
        return text[: min(offsets)] if offsets else None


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
    messages[0] = first | {"content": f"{first['content']}\n\n{instruction}".lstrip()}
    return messages
