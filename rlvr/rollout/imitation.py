"""Turn a demonstration into the tokens that the policy would have had to sample."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rlvr.data.demonstrations import is_trained
from rlvr.errors import RunError, first_line
from rlvr.models.chat import ChatFormat
from rlvr.rollout.tokenized import Tokenized
from rlvr.types import Message, Sample, Task, Tool


def imitate(chat: ChatFormat, task: Task, group: int = 0) -> Iterator[Sample]:
    """Yield a sample for each trained message, in the context that the gateway would give it."""
    for talk in task.reference:
        messages = talk["messages"]
        prompt = Tokenized()
        for place in (place for place, message in enumerate(messages) if is_trained(message)):
            with _explained(messages):
                prompt, reply = _split(chat, messages[: place + 1], talk["tools"], prompt)
            labels = [talk.get("label", 1.0)] * len(reply)
            yield Sample(prompt.ids, reply, [0.0] * len(reply), labels, group, talk.get("side", 0))


def whole_answers(chat: ChatFormat, pad: int | None, task: Task, group: int = 0) -> Iterator[Sample]:
    """Yield each side's last conversation, to be scored where transformers' classifiers read it."""
    for talk in {talk["side"]: talk for talk in task.reference}.values():
        ids = chat.render(talk["messages"], talk["tools"], add_generation_prompt=False)
        while ids[-1] == pad:
            ids.pop()
        yield Sample(ids, [0], [0.0], [talk["label"]], group, talk["side"])


def fits(chat: ChatFormat, limit: int, task: Task) -> bool:
    """Tell whether a demonstration is within the limit, and refuse one that the template cannot take."""
    longest = 0
    for talk in task.reference:
        if talk["tools"] or any("tool_calls" in message for message in talk["messages"]):
            _ = chat.call_opening  # refuses a template that drops them
        with _explained(talk["messages"]):
            text = chat.text(talk["messages"], talk["tools"], add_generation_prompt=False)
        longest = max(longest, len(text.encode()) + len(json.dumps(talk["messages"])))  # with any thinking
    samples = imitate(chat, task) if longest > limit else []
    return all(len(sample.prompt_ids) + len(sample.sampled_ids) <= limit for sample in samples)


@contextmanager
def _explained(messages: list[Message]) -> Iterator[None]:
    """Name the conversation that a template refuses."""
    try:
        yield
    except Exception as error:
        raise RunError(
            f"The chat template cannot render the conversation {messages[0]['content'][:60]!r} "
            f"({first_line(error)}). Mend it, or set model.chat_template."
        ) from error


def _split(
    chat: ChatFormat, messages: list[Message], tools: Sequence[Tool], last_prompt: Tokenized
) -> tuple[Tokenized, list[int]]:
    """Return the prompt, and the ids of the last message up to its stop token."""
    *before, last = messages
    prompt, whole = chat.text(before, tools), chat.text(messages, tools, add_generation_prompt=False)
    thought, _, said = last["content"].rpartition("</think>")
    thought = (last.get("reasoning_content") or thought.replace("<think>", "")).strip()
    known_ids, new_text = last_prompt.reuse(chat, prompt)
    ids = known_ids + chat.ids(new_text)
    if whole.startswith(prompt) and thought in whole[len(prompt) :]:
        end = chat.stop.search(whole, len(prompt))
        reply = chat.ids(whole[len(prompt) : end.end() if end else None])
    else:  # The template drops thinking, or writes a past reply otherwise than it prompts for one.
        reply = [] if chat.opened(ids) or not thought else chat.ids("<think>\n")
        if thought or chat.opened(ids):
            reply += chat.encode(thought + "\n" * bool(thought)) + chat.ids("</think>\n\n")
        reply += chat.encode(said.lstrip("\n"))
        if "tool_calls" in last:
            reply += chat.ids("\n" * bool(said.strip()) + chat.spelled(messages, tools))
    if not reply or reply[-1] not in chat.stop_ids:
        reply.append(chat.tokenizer.eos_token_id)
    return Tokenized(prompt, ids), reply
