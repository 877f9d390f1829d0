"""How an episode's calls are stored, so that a long conversation is written once and not once for each turn.

A call that goes on from an earlier one has that one's place under `after`. It lacks its `tools`, the
`messages` that the earlier call had, and the `prompt_ids` that the earlier call was given or sampled.

A call may also share only the start of those with the call before it, as when a template strips old thinking.
It then has `after` too, and `shares` says how many `messages` and `prompt_ids` it lacks.
"""

import operator
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from rlvr.tokens import TokenArray

Stored = dict[str, Any]

LOOK_BACK = 32
"""The most calls, such as a sub-agent's, that may lie between a call and the one that it goes on from."""
LEAST_SHARED_IDS = 1024
"""A call that shares only a shorter start is stored whole."""


def shortened(calls: Sequence[Stored]) -> list[Stored]:
    """Leave out of each call what it shares with an earlier one."""
    return [_shortened(calls, place) for place in range(len(calls))]


def whole(stored: Sequence[Stored]) -> list[Stored]:
    """Undo `shortened`. The `prompt_ids` that it joins are `TokenArray`s, which share their starts."""
    calls = []
    for call in map(dict, stored):
        if "after" in call:
            earlier = calls[call.pop("after")]
            shares = call.pop("shares", {})
            call["messages"] = earlier["messages"][: shares.get("messages")] + call["messages"]
            call["prompt_ids"] = _all_ids(earlier)[: shares.get("prompt_ids")] + call["prompt_ids"]
            call["tools"] = earlier["tools"]
        calls.append(call)
    return calls


def _shortened(calls: Sequence[Stored], place: int) -> Stored:
    """Return one call as it is stored."""
    call = calls[place]
    for after in reversed(range(max(0, place - LOOK_BACK), place)):
        earlier = calls[after]
        if _extends(call, earlier):
            return {"after": after} | _without(call, len(earlier["messages"]), len(_all_ids(earlier)))

    if place == 0 or call["tools"] != calls[place - 1]["tools"]:
        return call
    previous = calls[place - 1]
    ids = _all_ids(previous).shared_length(TokenArray.of(call["prompt_ids"]))
    if ids < LEAST_SHARED_IDS:
        return call
    messages = sum(takewhile(bool, map(operator.eq, previous["messages"], call["messages"])))
    shares = {"messages": messages, "prompt_ids": ids}
    return {"after": place - 1, "shares": shares} | _without(call, messages, ids)


def _without(call: Stored, messages: int, ids: int) -> Stored:
    """Copy a call without its tools, and without so many of its first messages and ids."""
    short = call | {"messages": call["messages"][messages:], "prompt_ids": call["prompt_ids"][ids:]}
    del short["tools"]
    return short


def _extends(call: Stored, earlier: Stored) -> bool:
    """Tell whether a call goes on from an earlier one."""
    messages = earlier["messages"]
    return (
        call["tools"] == earlier["tools"]
        and call["messages"][: len(messages)] == messages
        and TokenArray.of(call["prompt_ids"]).starts_with(_all_ids(earlier))
    )


def _all_ids(call: Stored) -> TokenArray:
    """Return the ids that a call was given and sampled."""
    return TokenArray.of(call["prompt_ids"]) + call["sampled_ids"]
