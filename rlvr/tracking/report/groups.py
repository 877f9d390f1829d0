"""A random sample of a run's groups that fits a page. Only the sampled lines are parsed."""

import heapq
import json
import random
from pathlib import Path
from typing import Any

from rlvr.data.stored_calls import whole
from rlvr.tracking.reading import whole_lines
from rlvr.tracking.stored_tasks import whole_task

MAX_CHARACTERS = 8000
"""Of one message. The middle of a longer one is left out."""
SMALLEST_GROUP_BYTES = 1000
MAX_HELD_BYTES = 2**28
SNIPPETS = 8


def sample_groups(run: Path, kind: str, budget: int) -> tuple[list[dict[str, Any]], int]:
    """Return groups whose JSON takes at most `budget` bytes, by step, and how many the file has."""
    rng, kept, held, total = random.Random(0), list[tuple[float, bytes]](), 0, 0
    for line in whole_lines(run / "episodes" / f"{kind}.jsonl.gz"):
        heapq.heappush(kept, (rng.random(), line))
        total, held = total + 1, held + len(line)
        while len(kept) > 1 + budget // SMALLEST_GROUP_BYTES or (held > MAX_HELD_BYTES and len(kept) > 1):
            held -= len(heapq.heappop(kept)[1])
    groups = []
    for _, line in sorted(kept, reverse=True):
        record = json.loads(line)
        group = _shown(record | {"task": whole_task(run, record["task"])})
        if (budget := budget - len(as_json(group))) < 0:
            break
        groups.append(group)
    return sorted(groups, key=lambda group: group["step"]), total


def as_json(value: Any) -> str:
    """Write JSON that cannot end the script element around it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _shown(group: dict[str, Any]) -> dict[str, Any]:
    """Keep what a reader wants of a group. What its episodes' conversations start with is kept once."""
    task, talks = group["task"], [_conversation(episode) for episode in group["episodes"]]
    starts = list(zip(*(talk[:-1] for talk in talks if talk), strict=False))
    shared = next((i for i, messages in enumerate(starts) if len(set(messages)) > 1), len(starts))
    prompt = task["prompt"] if isinstance(task["prompt"], str) else task["prompt"][-1]["content"]
    return {
        "step": group["step"],
        "set": group.get("set", ""),
        "task": group["task_id"],
        "title": str(prompt)[-160:],
        "reference": _short("" if task["reference"] is None else task["reference"]),
        "messages": [messages[0] for messages in starts[:shared]],
        "snippets": sorted(group.get("snippets", []), key=lambda found: -found["rows"])[:SNIPPETS],
        "episodes": [
            {
                "messages": talk[shared:],
                "tokens": sum(len(call["sampled_ids"]) for call in episode["calls"]),
                "turns": [turn["reward"] for turn in episode.get("turns", [])],
                "outcome": episode["outcome"],
                "error": episode["error"],
                "advantage": round(episode["advantage"], 3),
                "score": (score := episode["score"])
                and score | {"explanation": _short(score["explanation"])},
            }
            for episode, talk in zip(group["episodes"], talks, strict=True)
        ],
    }


def _conversation(episode: dict[str, Any]) -> list[tuple[str, str]]:
    """Return an episode's roles and texts. A call that extends the last one adds only what is new."""
    shown, known, several = [], [], len({call.get("agent") for call in episode["calls"]}) > 1
    worded: dict[int, tuple[str, str]] = {}  # By identity: later calls hold the earlier ones' messages.
    for call in whole(episode["calls"]):
        worded |= {
            id(message): _message(message) for message in call["messages"] if id(message) not in worded
        }
        messages = [worded[id(message)] for message in call["messages"]]
        shown += messages[len(known) :] if messages[: len(known)] == known else messages
        shown.append((call["agent"] if several else "assistant", call["text"]))
        known = [*messages, _message(call.get("reply") or {"role": "assistant", "content": call["text"]})]
    return [(role, _short(text)) for role, text in shown]


def _message(message: dict[str, Any]) -> tuple[str, str]:
    """Return a message's role, and its text with any tool calls."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    return message["role"], "\n".join(filter(None, [message["content"], *calls]))


def _short(value: Any) -> str:
    """Leave out the middle of a long text."""
    text, half = value if isinstance(value, str) else json.dumps(value), MAX_CHARACTERS // 2
    lost = len(text) - MAX_CHARACTERS
    return f"{text[:half]}\n[{lost:,} characters left out]\n{text[-half:]}" if lost > 0 else text
