"""An episode's earlier calls, and the prompts that extend them.

Where a request goes on from an earlier reply, and the template keeps that reply and all before it, the
prompt starts with the very ids that were sampled. Any other request starts a new branch.

Every request brings the whole conversation again. Each message is hashed and stored only the first time,
and only the text after the last reply is tokenized. The template still renders all of it: what it makes
of an old message may depend on a new one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rlvr.engines.chat import ChatFormat
from rlvr.tokens import TokenArray
from rlvr.types import Call, Message, Tool, arrays_of, digest


@dataclass(frozen=True)
class Prompt:
    """A rendered request. Its ids are `known_ids`, and then those of `new_text`."""

    messages: list[Message]
    """With the reasoning that the client left out put back."""
    tools: list[Tool]
    key: str
    """Names the conversation."""
    text: str
    known_ids: TokenArray
    new_text: str
    repeats_stop: bool = False
    """Whether `new_text` starts with the stop token that `known_ids` ends with."""


@dataclass(frozen=True)
class _Earlier:
    """A call, and enough of its prompt's text to know it again. Keeping every text would be quadratic."""

    call: Call
    text_length: int
    text_hash: int | None
    """None if the agent was not shown all that was sampled."""

    def starts(self, text: str) -> bool:
        """Tell whether a text starts with the call's prompt."""
        return self.text_hash is not None and hash(text[: self.text_length]) == self.text_hash


@dataclass
class _Node:
    """A message at its place in a conversation, with all that has been worked out about it."""

    given: Message
    key: str
    """Names the conversation up to and including it."""
    earlier: _Earlier | None = None
    """The call whose reply it is."""
    complete: Message = field(default_factory=dict)
    """With what the client left out of that reply."""
    marked: Message = field(default_factory=dict)
    """Ready for the template."""


class History:
    """Replies are known again by what they say, and by the conversation up to them."""

    def __init__(self) -> None:
        self._earlier: dict[str, _Earlier] = {}
        self._nodes: dict[tuple[str, str, str], _Node] = {}
        self._tools: list[Tool] = []
        self._marked_tools: list[Tool] = []

    def add(self, prompt: Prompt, call: Call, *, shown_whole: bool) -> None:
        """Remember a call. Only a reply that the agent was shown whole can be extended."""
        text_hash = hash(prompt.text) if shown_whole else None
        self._earlier[_key_after(prompt.key, call.reply)] = _Earlier(call, len(prompt.text), text_hash)

    def prompt(self, chat: ChatFormat, messages: list[Message], tools: list[Tool]) -> Prompt:
        """Render a request. Many clients drop reasoning; whether it stays is for the template to say."""
        if tools != self._tools:
            self._tools = tools
            self._marked_tools = chat.marked(tools)
        nodes = self._look_up(chat, messages)
        complete = [node.complete for node in nodes]
        text = chat.marked_text([node.marked for node in nodes], self._marked_tools)

        for place in reversed(range(len(nodes))):
            earlier = nodes[place].earlier
            if not earlier or not earlier.starts(text) or not _is_kept(chat, complete, tools, place):
                continue
            stop = chat.stop.search(text, earlier.text_length)
            if not stop:
                break
            arrays = arrays_of(earlier.call)
            known_ids = arrays.prompt_ids + arrays.sampled_ids
            new_text = text[stop.start() :]
            repeats_stop = not earlier.call.truncated
            return Prompt(complete, self._tools, nodes[-1].key, text, known_ids, new_text, repeats_stop)
        return Prompt(complete, self._tools, nodes[-1].key, text, TokenArray(), text)

    def _look_up(self, chat: ChatFormat, messages: list[Message]) -> list[_Node]:
        """Return the node of each message, and make those that are new."""
        nodes = []
        key = ""
        for message in messages:
            place = (key, message["role"], message["content"])
            node = self._nodes.get(place)
            if node is None or node.given != message:
                node = self._nodes[place] = _Node(message, _key_after(key, message))
            key = node.key
            earlier = self._earlier.get(key) if message["role"] == "assistant" else None
            if not node.complete or earlier is not node.earlier:
                node.earlier = earlier
                node.complete = earlier.call.reply | node.given if earlier else node.given
                node.marked = chat.marked(node.complete)
            nodes.append(node)
        return nodes


def _key_after(key: str, message: Message) -> str:
    """Hash a conversation with one more message. A handoff swaps the system message, so that is left out."""
    if message["role"] == "system":
        return key
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return digest(key, message["role"], message["content"].strip(), calls)


def _is_kept(chat: ChatFormat, messages: list[Message], tools: Sequence[Tool], place: int) -> bool:
    """Tell whether the template keeps all of the reply at `place`, and ends it with a stop token."""
    # Templates decide that by what follows a reply, so the turns before it need not be rendered again.
    first_reply = next(i for i, message in enumerate(messages) if message["role"] == "assistant")
    window = messages[:first_reply] + messages[place:]
    outline = chat.text(_outline(chat.mark, window), tools)

    before = outline.find(f"{chat.mark}-content-{first_reply - 1}-")
    after = outline.find(f"{chat.mark}-content-{first_reply + 1}-")
    texts = [key for key in ("content", "reasoning_content") if messages[place].get(key)]
    return (
        0 <= before < after
        and bool(chat.stop.search(outline, before, after))
        and all(f"{chat.mark}-{key}-{first_reply}-" in outline for key in texts)
    )


def _outline(mark: str, messages: list[Message]) -> list[Message]:
    """Put a label in place of each text, so that the template shows which it keeps."""
    return [
        message
        | {key: f"{mark}-{key}-{place}-" for key in ("content", "reasoning_content") if message.get(key)}
        | ({} if message["role"] == "assistant" else {"content": f"{mark}-content-{place}-"})
        for place, message in enumerate(messages)
    ]
