"""How an episode's calls are stored, so that a long conversation is written once and not once for each turn.

A call that goes on from an earlier one has that one's place under `after`. It lacks its `tools`, the
`messages` that the earlier call had, and the `prompt_ids` that the earlier call was given or sampled.
"""

from collections.abc import Sequence
from typing import Any

from rlvr.tokens import TokenArray

Stored = dict[str, Any]


def shortened(calls: Sequence[Stored]) -> list[Stored]:
    """Leave out of each call what it shares with the last one that it goes on from."""
    stored = []
    for place, call in enumerate(calls):
        after = next((number for number in reversed(range(place)) if _extends(call, calls[number])), None)
        if after is None:
            stored.append(call)
            continue
        earlier = calls[after]
        short = {"after": after} | call
        del short["tools"]
        short["messages"] = call["messages"][len(earlier["messages"]) :]
        short["prompt_ids"] = call["prompt_ids"][len(earlier["prompt_ids"]) + len(earlier["sampled_ids"]) :]
        stored.append(short)
    return stored


def whole(stored: Sequence[Stored]) -> list[Stored]:
    """Undo `shortened`. The `prompt_ids` that it joins are `TokenArray`s, which share their starts."""
    calls = []
    for call in map(dict, stored):
        if "after" in call:
            earlier = calls[call.pop("after")]
            call["messages"] = earlier["messages"] + call["messages"]
            call["prompt_ids"] = _all_ids(earlier) + call["prompt_ids"]
            call["tools"] = earlier["tools"]
        calls.append(call)
    return calls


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
