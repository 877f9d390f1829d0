"""A reply that the agent has begun, for the policy to go on with. The prefill is prompt, and not trained."""

from dataclasses import dataclass
from os.path import commonprefix

from rlvr.models.chat import ChatFormat
from rlvr.rollout.protocol import RequestError
from rlvr.types import Message, Task


@dataclass(frozen=True)
class Prefill:
    """The start of a reply."""

    reasoning: str
    content: str
    is_thinking: bool
    """Whether the policy goes on with the reasoning, and not with the content."""

    @classmethod
    def of(cls, chat: ChatFormat, message: Message) -> "Prefill | None":
        """Read a request's last message, unless it is empty. It may spell its reasoning out in its text."""
        if "tool_calls" in message:
            raise RequestError("The last message calls tools, so it is no prefill. Add the tools' results.")
        content = message["content"]
        reasoning = message.get("reasoning_content", "")
        if not content and not reasoning:
            return None
        if chat.template.thinking and content.lstrip().startswith("<think>"):
            reasoning, closed, content = content.lstrip().removeprefix("<think>").partition("</think>")
            return cls(reasoning.lstrip(), content.lstrip(), is_thinking=not closed)
        return cls(reasoning, content, is_thinking=not content)

    def text(self, chat: ChatFormat) -> str:
        """Return what follows the generation prompt, with any markup that the template puts around it."""
        end = f"{chat.mark}-"
        reply = {"role": "assistant", "content": self.content}
        if self.is_thinking:
            reply["reasoning_content"] = self.reasoning + end
        else:
            reply["content"] += end
            if self.reasoning:
                reply["reasoning_content"] = self.reasoning

        question = Task("?").messages
        prompt = chat.text(question)
        written, found, _ = chat.text([*question, reply], add_generation_prompt=False).partition(end)
        if found and written.startswith(prompt):
            return written[len(prompt) :]
        return self._by_hand(chat, prompt)

    def _by_hand(self, chat: ChatFormat, prompt: str) -> str:
        """Write the prefill for a template that, like DeepSeek-R1's, never shows the thinking of a reply."""
        closing = chat.thinking_closed(prompt)
        if not self.reasoning and not self.is_thinking:
            return closing + chat.marked(self.content)
        thinking = chat.template.thinking
        if not thinking:
            raise ValueError("it shows no reasoning, so prefill only the reply's text")

        text = "" if closing else thinking.opening
        text += chat.marked(self.reasoning)
        if not self.is_thinking:
            text += thinking.closing + thinking.answer_opening + chat.marked(self.content)
        return text

    def rest_of(self, reply: Message) -> Message:
        """Copy a whole reply without the prefill, since both APIs return only what follows it."""
        rest = reply | {"content": _after(self.content, reply["content"])}
        reasoning = _after(self.reasoning, rest.pop("reasoning_content", ""))
        if reasoning:
            rest["reasoning_content"] = reasoning
        return rest


def _after(start: str, text: str) -> str:
    """Remove the start of a text. A parser may have stripped it, or it may end in half a character."""
    if text.startswith(start):
        return text.removeprefix(start)
    text = text.lstrip()
    return text.removeprefix(commonprefix([start.lstrip(), text]))  # noqa: RUF071 - these are no paths
