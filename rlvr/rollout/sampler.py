"""Answer a request from an engine. Nothing constrains a token, so the trainer can match every one."""

import json
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from rlvr.engines.base import NOTHING, Completion, Engine, Request
from rlvr.errors import RunError, first_line
from rlvr.models.chat import ChatFormat
from rlvr.rollout.encoder import PromptEncoder
from rlvr.rollout.history import Prompt
from rlvr.rollout.protocol import ChatRequest, RequestError
from rlvr.rollout.replies import Parser, read_reply
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, speaker
from rlvr.tokens import as_field
from rlvr.types import Call, Message, derive_seed

FIRST_STRETCH = 64
"""With stop strings, so many tokens are sampled before the first look, and then twice as many each time."""


class Sampler:
    """Renders the template, samples, and reads the reply."""

    def __init__(self, engine: Engine, chat: ChatFormat, parser: Parser | None = None) -> None:
        self._engine = engine
        self._chat = chat
        self._parser = parser
        self._encoder = PromptEncoder(chat)

    def expect(self, *, first: bool) -> Callable[[], None]:
        """Announce that a request may come."""
        return self._engine.expect(first=first)

    async def close(self) -> None:
        """End the engine."""
        self._encoder.close()
        await self._engine.close()

    async def answer(self, line: EpisodeSession, request: ChatRequest, most: int | None) -> Call:
        """Sample a reply of at most so many tokens."""
        chat = self._chat
        start = time.time()
        opening = chat.encode(self._opening(request), literal=False)
        prompt = self._prompt(line, request)
        seed = derive_seed(line.seed, line.requests)
        line.requests += 1  # Before anything is awaited, so that parallel calls are numbered as they came.

        new_ids = await self._encoder.new_ids(prompt)
        text_ids = prompt.known_ids + new_ids
        prompt_ids = text_ids + opening
        if len(prompt_ids) > chat.max_prompt_tokens:
            reason = f"the prompt has {len(prompt_ids)} tokens, and the limit is {chat.max_prompt_tokens}"
            raise EpisodeEnd("prompt_too_long", reason)
        limits = [line.sampling.max_new_tokens or chat.max_new_tokens, chat.context - len(prompt_ids), most]
        wanted = Request(
            as_field(prompt_ids),
            max_tokens=min(filter(None, limits)),
            temperature=line.sampling.temperature,
            seed=seed,
            stop_ids=chat.stop_ids,
            route=line.route,
            top_p=line.sampling.top_p,
        )
        line.arrived()
        done, before_stop = await self._generate(wanted, request.stops)

        text = chat.decode(opening + done.ids)
        tools = [] if request.tool_choice == "none" else prompt.tools
        if before_stop is None:
            said = opening + done.ids
            reply, line.malformed = read_reply(chat, self._parser, new_ids, said, tools, seed, text)
        else:
            said = opening + chat.encode(before_stop, literal=False)
            reply, line.malformed = read_reply(chat, self._parser, new_ids, said, tools, seed)
        too_many_calls = request.parallel_tool_calls is False and len(reply.get("tool_calls", [])) > 1
        if too_many_calls:
            del reply["tool_calls"][1:]

        call = Call(
            messages=prompt.messages,
            text=chat.opened(new_ids) + text,
            prompt_ids=as_field(prompt_ids),
            sampled_ids=done.ids,
            logprobs=done.logprobs,
            versions=done.versions,
            truncated=before_stop is None and done.ids[-1] not in chat.stop_ids,
            reply=reply,
            tools=prompt.tools,
            agent=speaker.get() or request.model,
            start=start,
            end=time.time(),
        )
        line.history.add(prompt, text_ids, call, shown_whole=before_stop is None and not too_many_calls)
        return call

    def _opening(self, request: ChatRequest) -> str:
        """Return how the reply must start. That goes into the prompt, and is not trained."""
        choice, opening = request.tool_choice, self._chat.call_opening if request.tools else ""
        readable = self._parser or getattr(self._chat.tokenizer, "response_template", None)
        if request.tools and not (readable or "<tool_call>" in opening or "<function=" in opening):
            raise RunError(
                f"{self._chat.name} starts a tool call with {opening!r}, a form that the gateway cannot "
                "read. Set model.reply_parser, or model.chat_template=tools to ask for one that it can."
            )
        if not request.tools or choice in (None, "auto", "none"):
            return ""
        return opening if isinstance(choice, str) else opening + choice.function.name

    def _prompt(self, line: EpisodeSession, request: ChatRequest) -> Prompt:
        """Render the request."""
        try:
            return line.history.prompt(self._chat, _with_format(request), request.schemas)
        except Exception as error:
            raise RequestError(f"The chat template refused the messages ({first_line(error)}).") from error

    async def _generate(self, request: Request, stops: list[str]) -> tuple[Completion, str | None]:
        """Sample up to the token that completes a stop string. If one does, return the text before it too."""
        if not stops:
            return await self._engine.generate(request), None

        def stopped(length: int) -> list[str]:
            text = self._chat.decode(done.ids[:length])
            return [text.partition(stop)[0] for stop in stops if stop in text]

        done = NOTHING
        while not stopped(len(done.ids)):
            if len(done.ids) == request.max_tokens or not request.stop_ids.isdisjoint(done.ids[-1:]):
                return done, None
            size = min(max(FIRST_STRETCH, len(done.ids)), request.max_tokens - len(done.ids))
            done += await self._engine.generate(replace(request.after(done), max_tokens=size))
        end = bisect_left(range(len(done.ids)), True, key=lambda length: bool(stopped(length)))
        return Completion(done.ids[:end], done.logprobs[:end], done.versions[:end]), min(
            stopped(end), key=len
        )


def _with_format(request: ChatRequest) -> list[Message]:
    """Return the messages, the first of which asks for the response format."""
    (first, *rest), shape = request.plain_messages(), request.response_format
    if shape and shape.type != "text":
        wish = "Give your final answer as one JSON object and nothing else."
        if schema := shape.json_schema.get("schema"):
            wish += f" It must follow this schema:\n{json.dumps(schema, ensure_ascii=False)}"
        first = first | {"content": f"{first['content']}\n\n{wish}".lstrip()}
    return [first, *rest]
