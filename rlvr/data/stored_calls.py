"""How an episode's calls are stored, so that a long conversation is written once and not once for each turn.

A call that continues an earlier one has that one's index under `after`. It lacks its `tools`, the `messages`
that the earlier call had, and the `prompt_ids` that the earlier call was given or sampled.

A call may also share only a prefix of those with the call before it, as when a template strips old thinking.
It then has `after` too, and `shares` says how many `messages` and `prompt_ids` it lacks.
"""

from collections.abc import Sequence
from typing import Any

from rlvr.tokens import TokenArray

Stored = dict[str, Any]
"""A `Call` as a dictionary."""

LOOK_BACK = 32
"""The most calls, such as a sub-agent's, that may lie between a call and the one that it continues."""
LEAST_SHARED_IDS = 1024
"""A call that shares only a shorter prefix is stored whole."""


def shortened(calls: Sequence[Stored]) -> list[Stored]:
    """Leave out of each of an episode's calls what it shares with an earlier one."""
    return [_shortened_call(calls, index) for index in range(len(calls))]


def whole(stored: Sequence[Stored]) -> list[Stored]:
    """Restore calls that were `shortened`. Restored `prompt_ids` are `TokenArray`s, which share prefixes."""
    calls = []
    for stored_call in stored:
        call = dict(stored_call)
        if "after" in call:
            earlier = calls[call.pop("after")]
            # Without `shares`, both slices end at None, and so take everything.
            shares = call.pop("shares", {})
            call["messages"] = earlier["messages"][: shares.get("messages")] + call["messages"]
            call["prompt_ids"] = _all_ids(earlier)[: shares.get("prompt_ids")] + call["prompt_ids"]
            call["tools"] = earlier["tools"]
        calls.append(call)
    return calls


def _shortened_call(calls: Sequence[Stored], index: int) -> Stored:
    """Return the call at an index as it is stored."""
    call = calls[index]
    for earlier_index in reversed(range(max(0, index - LOOK_BACK), index)):
        earlier = calls[earlier_index]
        if _continues(call, earlier):
            rest = _without_prefix(call, len(earlier["messages"]), len(_all_ids(earlier)))
            return {"after": earlier_index} | rest

    if index == 0 or call["tools"] != calls[index - 1]["tools"]:
        return call
    previous = calls[index - 1]
    shared_ids = _all_ids(previous).shared_length(TokenArray.of(call["prompt_ids"]))
    if shared_ids < LEAST_SHARED_IDS:
        return call

    shared_messages = _count_shared_messages(previous, call)
    shares = {"messages": shared_messages, "prompt_ids": shared_ids}
    return {"after": index - 1, "shares": shares} | _without_prefix(call, shared_messages, shared_ids)


def _count_shared_messages(first: Stored, second: Stored) -> int:
    """Count the messages with which two calls both start."""
    count = 0
    for one, other in zip(first["messages"], second["messages"], strict=False):
        if one != other:
            break
        count += 1
    return count


def _without_prefix(call: Stored, message_count: int, id_count: int) -> Stored:
    """Copy a call without its tools, and without so many of its first messages and prompt ids."""
    short = dict(call)
    short["messages"] = call["messages"][message_count:]
    short["prompt_ids"] = call["prompt_ids"][id_count:]
    del short["tools"]
    return short


def _continues(call: Stored, earlier: Stored) -> bool:
    """Tell whether a call has an earlier one's tools, and starts with all of its messages and ids."""
    messages = earlier["messages"]
    return (
        call["tools"] == earlier["tools"]
        and call["messages"][: len(messages)] == messages
        and TokenArray.of(call["prompt_ids"]).starts_with(_all_ids(earlier))
    )


def _all_ids(call: Stored) -> TokenArray:
    """Return a call's prompt ids followed by its sampled ids."""
    return TokenArray.of(call["prompt_ids"]) + call["sampled_ids"]
