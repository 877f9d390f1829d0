"""Measure what router replay costs the driver and a rank at real size, and print one line of JSON.

The records are those of Qwen3-30B-A3B, 48 layers of 8 experts. An episode has 50 turns and 32K tokens, of
which a prompt of 2,000 is shared by its group of 8. No model runs, and all times are CPU time.
"""

import argparse
import io
import json
import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import orjson
import pybase64

from rlvr.engines.base import Completion, Request
from rlvr.engines.vllm_client import _cut_out_experts, _parse_experts
from rlvr.experts import RoutedExperts
from rlvr.rollout.group_experts import GroupExperts
from rlvr.tokens import TokenArray, as_field
from rlvr.training.packing import Tree, path_of
from rlvr.training.routing.agreement import agree_on_experts
from rlvr.training.routing.lending import Lender
from rlvr.training.routing.placement import recorded_experts
from rlvr.types import Sample

T = TypeVar("T")

RECORD = (48, 8)
GROUP_SIZE = 8
TURNS = 50
PROMPT_TOKENS = 2000
REPLY_TOKENS = 400
TOOL_TOKENS = 215
LONG_REPLY_TOKENS = 32768


def timed(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """Return a function's result and its CPU seconds."""
    start = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - start


def roll_out(group: int, figures: dict[str, float]) -> list[Sample]:
    """Return a group's samples, whose episodes take each turn at the same time. Add to the `figures`."""
    rng = np.random.default_rng(group)
    known = GroupExperts()
    prompts = [TokenArray.of(rng.integers(150_000, size=PROMPT_TOKENS))] * GROUP_SIZE
    episodes: list[list[Sample]] = [[] for _ in prompts]
    for _ in range(TURNS):
        requests = []
        for prompt in prompts:
            so_far, seconds = timed(known.known, prompt)
            figures["gateway_seconds"] += seconds
            requests.append(
                Request(as_field(prompt), REPLY_TOKENS, 1, 0, frozenset(), experts_from=len(so_far))
            )

        for episode, request in enumerate(requests):
            ids = rng.integers(150_000, size=REPLY_TOKENS).tolist()
            sent = np.zeros((len(request.prompt) - request.max_cached + len(ids) - 1, *RECORD), np.uint8)
            experts, seconds = timed(known.add, request, Completion(ids, [], [], RoutedExperts(sent)))
            figures["gateway_seconds"] += seconds
            figures["bytes_sent"] += sent.nbytes

            reply = TokenArray.of(ids)
            zeros = TokenArray.repeated(0.0, len(ids))
            episodes[episode].append(
                Sample(request.prompt, reply, zeros, zeros, group, episode, experts=experts)
            )
            prompts[episode] = request.prompt + reply + rng.integers(150_000, size=TOOL_TOKENS)
    return [sample for episode in episodes for sample in episode]


def bytes_held(samples: list[Sample]) -> int:
    """Count the memory behind the samples' records, where a view counts as the whole of its array."""
    arrays = {}
    for sample in samples:
        assert isinstance(sample.experts, RoutedExperts)
        for part in sample.experts.parts:
            array = part if part.base is None else part.base
            arrays[id(array)] = array.nbytes
    return sum(arrays.values())


def long_reply() -> dict[str, float]:
    """Time the two steps of reading one long reply's experts from vLLM."""
    file = io.BytesIO()
    np.save(file, np.random.default_rng(0).integers(128, size=(LONG_REPLY_TOKENS, *RECORD), dtype=np.uint8))
    reply = orjson.dumps({"routed_experts": pybase64.b64encode_as_string(file.getvalue())})
    (_, encoded), on_the_loop = timed(_cut_out_experts, reply)
    _, in_a_thread = timed(_parse_experts, encoded, LONG_REPLY_TOKENS)
    return {"long_reply_ms_on_the_loop": 1e3 * on_the_loop, "long_reply_ms_in_a_thread": 1e3 * in_a_thread}


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=16)
    groups = parser.parse_args().groups

    totals = {"gateway_seconds": 0.0, "bytes_sent": 0.0}
    samples = [sample for group in range(groups) for sample in roll_out(group, totals)]
    episodes = groups * GROUP_SIZE
    tokens = episodes * (len(path_of(samples[-1])) - PROMPT_TOKENS) + groups * PROMPT_TOKENS

    samples, agreement_seconds = timed(agree_on_experts, samples)
    message = pickle.dumps(Lender().lend([samples]), protocol=5)
    tree = Tree.of([path_of(sample) for sample in samples[:TURNS]])
    _, placement_seconds = timed(recorded_experts, samples[:TURNS], tree.paths, range(len(tree.tokens)))

    figures = {
        "bytes_sent_per_token": totals["bytes_sent"] / tokens,
        "bytes_held_per_token": bytes_held(samples) / tokens,
        "message_bytes_per_token": len(message) / tokens,
        "gateway_ms_per_call": 1e3 * totals["gateway_seconds"] / len(samples),
        "agreement_ms_per_episode": 1e3 * agreement_seconds / episodes,
        "placement_ms_per_episode": 1e3 * placement_seconds,
    }
    print(json.dumps({name: round(value, 2) for name, value in (figures | long_reply()).items()}))


if __name__ == "__main__":
    main()
