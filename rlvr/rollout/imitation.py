"""Turn demonstrations and preference data into samples for supervised training.

A demonstrated reply gets the prompt that the gateway would give it, and the tokens that the policy would
have had to sample. So SFT trains the very format in which RL later rolls out.

The `reference` of such a task is a list of conversations. Each has `messages` and `tools`, and in
preference data a `label` and a `side` too.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rlvr.content import text_of
from rlvr.data.demonstrations import is_trained
from rlvr.errors import RunError, first_line
from rlvr.image_files import ImageError
from rlvr.models.chat import ChatFormat
from rlvr.models.markup import HERMES, THINK_TAGS
from rlvr.rollout.tokenized import Tokenized
from rlvr.types import Message, Sample, Task, Tool


def imitate(chat: ChatFormat, task: Task, group: int = 0) -> Iterator[Sample]:
    """Yield a sample for each trained message of a task. Its advantages repeat the conversation's label."""
    for conversation in task.reference:
        messages = _as_sampled(chat, conversation["messages"])
        prompt = Tokenized()
        for index, message in enumerate(messages):
            if not is_trained(message):
                continue
            with _explain_template_errors(messages):
                prompt, reply_ids = prompt_and_reply(
                    chat, messages[: index + 1], conversation["tools"], prompt
                )
            yield Sample(
                prompt_ids=prompt.ids,
                sampled_ids=reply_ids,
                logprobs=[0.0] * len(reply_ids),
                advantages=[conversation.get("label", 1.0)] * len(reply_ids),
                group=group,
                episode=conversation.get("side", 0),
                images=chat.placed_images(prompt.text, prompt.ids),
            )


def whole_answers(chat: ChatFormat, pad: int | None, task: Task, group: int = 0) -> Iterator[Sample]:
    """Yield a sample for each side of a preference, with which to train a reward model.

    The prompt is the side's whole last conversation. The one sampled token is a placeholder: it makes the
    trainer read the model's output at the last token of the prompt.
    """
    last_by_side = {conversation["side"]: conversation for conversation in task.reference}
    for side, conversation in last_by_side.items():
        text = chat.text(conversation["messages"], conversation["tools"], add_generation_prompt=False)
        ids = chat.ids(text)
        while ids[-1] == pad:  # transformers' classifiers read the last token that is no padding.
            ids.pop()
        yield Sample(
            prompt_ids=ids,
            sampled_ids=[0],
            logprobs=[0.0],
            advantages=[conversation["label"]],
            group=group,
            episode=side,
            images=chat.placed_images(text, ids),
        )


def fits(chat: ChatFormat, limit: int, task: Task) -> bool:
    """Tell whether each of a task's samples has at most `limit` tokens.

    Raises:
        RunError: If the chat template cannot render one of the task's conversations, or drops its tools.
    """
    most_bytes = 0
    for conversation in task.reference:
        messages = conversation["messages"]
        if conversation["tools"] or any("tool_calls" in message for message in messages):
            _ = chat.call_opening  # Reading it refuses a template that drops tools.
        with _explain_template_errors(messages):
            text = chat.text(messages, conversation["tools"], add_generation_prompt=False)
        # The JSON allows for thinking that is trained, but that the template leaves out of its text.
        size = len(text.encode()) + len(json.dumps(messages)) + chat.image_tokens(messages)
        most_bytes = max(most_bytes, size)

    if most_bytes <= limit:  # A token has at least one byte, so a short task needs no tokenizing.
        return True
    return all(len(sample.prompt_ids) + len(sample.sampled_ids) <= limit for sample in imitate(chat, task))


@contextmanager
def _explain_template_errors(messages: list[Message]) -> Iterator[None]:
    """Turn an error of the chat template into one that names the conversation."""
    try:
        yield
    except ImageError:
        raise
    except Exception as error:
        raise RunError(
            f"The chat template cannot render the conversation {text_of(messages[0]['content'])[:60]!r} "
            f"({first_line(error)}). Mend it, or set model.chat_template."
        ) from error


def _as_sampled(chat: ChatFormat, messages: list[Message]) -> list[Message]:
    """Return a conversation with the replies that the gateway would have recorded for this model."""
    markup = chat.template.thinking
    if markup and not markup.is_tagged:  # Its template would take the data's `<think>` tags for an answer.
        messages = list(messages)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and "</think>" in message["content"]:
                thinking, answer = _thinking_and_answer(message)
                messages[index] = message | {"content": answer.lstrip(), "reasoning_content": thinking}
    return chat.template.turns(messages)


def prompt_and_reply(
    chat: ChatFormat, messages: list[Message], tools: Sequence[Tool], previous_prompt: Tokenized
) -> tuple[Tokenized, list[int]]:
    """Return the prompt for the last message, and that message's ids up to and including a stop token."""
    prompt_text = chat.text(messages[:-1], tools)
    known_ids, new_text = previous_prompt.reuse(chat, prompt_text)
    prompt_ids = known_ids + chat.ids(new_text)

    whole_text = chat.text(messages, tools, add_generation_prompt=False)
    thinking, _ = _thinking_and_answer(messages[-1])
    reply_start = len(prompt_text)
    if whole_text.startswith(prompt_text) and thinking in whole_text[reply_start:]:
        stop = chat.stop.search(whole_text, reply_start)
        reply_end = stop.end() if stop else len(whole_text)
        reply_ids = chat.ids(whole_text[reply_start:reply_end])
    else:
        # The template drops thinking, or writes a past reply otherwise than it prompts for one.
        reply_ids = _assemble_reply(chat, messages, tools, prompt_text)

    if not reply_ids or reply_ids[-1] not in chat.stop_ids:
        reply_ids.append(chat.turn_end(messages[-1]))
    return Tokenized(prompt_text, prompt_ids), reply_ids


def _thinking_and_answer(message: Message) -> tuple[str, str]:
    """Split a reply whose thinking is in `reasoning_content`, or in `<think>` tags in its content."""
    tagged, _, answer = message["content"].rpartition("</think>")
    thinking = message.get("reasoning_content") or tagged.replace("<think>", "")
    return thinking.strip(), answer


def _assemble_reply(
    chat: ChatFormat, messages: list[Message], tools: Sequence[Tool], prompt_text: str
) -> list[int]:
    """Return the ids of the last message, put together from its thinking, its answer and its tool calls."""
    markup = chat.template.thinking or THINK_TAGS
    thinking, answer = map(chat.marked, _thinking_and_answer(messages[-1]))
    answer = answer.lstrip("\n")

    closing = chat.thinking_closed(prompt_text)
    pieces = [closing]
    if thinking:
        closing_tag = markup.closing.lstrip("\n")
        line_end = markup.closing.removesuffix(closing_tag)
        pieces = ["" if closing else markup.opening, thinking + line_end, closing_tag]

    if "tool_calls" not in messages[-1]:
        pieces += [markup.answer_opening, answer]
    elif answer.strip():
        text_opening, _ = (chat.template.calls or HERMES).text_frame
        pieces += [text_opening, answer, chat.spelled(messages, tools)]
    else:
        pieces.append(chat.without_text(chat.spelled(messages, tools)))
    return [id_ for piece in pieces for id_ in chat.ids(piece)]
