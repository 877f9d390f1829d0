"""Time a step of episodes of 20 and of 80 turns: the real launch, the embedded engine and a tiny model.

Other arguments are overrides for the launch. Each figure is the median over the steps after the first.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.functional import scaled_dot_product_attention

from rlvr import Task, Turn
from rlvr.engines.embedded import EmbeddedEngine, Waiting
from rlvr.launch import launch
from rlvr.tracking.reading import records
from tests.tiny import save_model

EPISODES = 8
STEPS = 4
REPLY_TOKENS = 6
SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
LAYERS = 2
HEAD_WIDTH = 8
FIGURES = ["seconds", "rollout_seconds", "engine_seconds", "update_seconds", "episode_tokens", "tokens_read"]


class Chatter:
    """An environment that answers at once, and has a reward with a spread under a random model."""

    def __init__(self, task: Task, turns: int) -> None:
        self._turns_left = turns

    async def reset(self) -> str:
        """Open the conversation."""
        return "Say something."

    async def step(self, reply: str) -> Turn:
        """Ask for more."""
        self._turns_left -= 1
        return Turn("Go on.", reward=random.Random(reply).random(), done=not self._turns_left)


@contextmanager
def watching_the_engine() -> Iterator[list[Counter[str]]]:
    """Yield a list that gets, the engine's figures for each step."""
    steps: list[Counter[str]] = [Counter() for _ in range(STEPS)]
    decode: Callable[..., None] = EmbeddedEngine._decode

    def watched(engine: EmbeddedEngine, taken: Waiting, *arguments: Any) -> None:
        totals: Any = steps[engine._version]
        longest = max(len(request.prompt) + request.max_tokens for request, _ in taken)
        totals["episode_tokens"] = max(totals["episode_tokens"], longest)

        def count(_: Any, inputs: Any, __: Any) -> None:
            totals["tokens_read"] += inputs[0].numel()

        start = time.perf_counter()
        with engine._model.get_input_embeddings().register_forward_hook(count):
            decode(engine, taken, *arguments)
        totals["engine_seconds"] += time.perf_counter() - start

    with patch.object(EmbeddedEngine, "_decode", watched):
        yield steps


def attention_floor(turns: int, tokens: int) -> float:
    """Time torch's attention kernel alone on a step of episodes of so many tokens.

    Each token attends to all before it, once while sampling and once in the update. No cache saves that,
    and it grows with the square of the turns.
    """
    heads = SHAPE["num_attention_heads"]
    per_turn = tokens // turns
    keys = torch.randn(EPISODES, 1, tokens, HEAD_WIDTH)
    # The query heads share one key head, so they can be rows of one product.
    new_prompt = torch.randn(EPISODES, 1, heads * (per_turn - REPLY_TOKENS + 1), HEAD_WIDTH)
    new_token = torch.randn(EPISODES, 1, heads, HEAD_WIDTH)
    whole = torch.randn(EPISODES, heads, tokens, HEAD_WIDTH, requires_grad=True)
    start = time.perf_counter()
    for _ in range(LAYERS):
        for turn in range(1, turns + 1):
            past = keys[:, :, : turn * per_turn]
            for queries in [new_prompt, *[new_token] * (REPLY_TOKENS - 1)]:
                scaled_dot_product_attention(queries, past, past)
        scaled_dot_product_attention(whole, whole, whole, is_causal=True).sum().backward()
    return time.perf_counter() - start


def measure(model: Path, folder: Path, turns: int, overrides: list[str]) -> dict[str, float]:
    """Train for a few steps, and return the figures of one."""
    arguments = [
        f"model.name='{model}'",
        f"run.dir='{folder}'",
        f"agent={{_target_:benchmarks.long_episodes.Chatter,turns:{turns}}}",
        "reward=turns",
        "device=cpu",
        "precision=fp32",
        "rollout.engine=embedded",
        "rollout.prompts_per_step=1",
        f"rollout.group_size={EPISODES}",
        f"rollout.max_turns={turns}",
        f"rollout.max_new_tokens={REPLY_TOKENS}",
        "rollout.max_prompt_tokens=8000",
        "train.micro_batch_tokens=8192",
        f"train.steps={STEPS}",
        "eval.limit=0",
        *overrides,
    ]
    with watching_the_engine() as steps, redirect_stdout(sys.stderr):
        if launch("templates.rl.rlvr.grpo", arguments):
            raise SystemExit("The launch failed; its output is above.")
    lines = [line for line in records(folder / "metrics.jsonl") if "rollout_seconds" in line]
    lines = [line | step for line, step in zip(lines, steps, strict=True)][1:]
    figures = {name: statistics.median(line[name] for line in lines) for name in FIGURES}
    floor = statistics.median(attention_floor(turns, int(figures["episode_tokens"])) for _ in range(3))
    return figures | {
        "attention_floor_seconds": floor,
        "seconds_above_floor": figures["seconds"] - floor,
        "logprob_gap": max(line["logprob_gap"] for line in lines),
    }


def main() -> None:
    """Print one JSON line."""
    _, overrides = argparse.ArgumentParser(description=__doc__).parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        model = save_model(Path(temporary, "model"), "llama", max_position_embeddings=8192, **SHAPE)
        short, long = (measure(model, Path(temporary, f"run{n}"), n, overrides) for n in (20, 80))
    results = {
        "20_turns": {name: float(f"{value:.4g}") for name, value in short.items()},
        "80_turns": {name: float(f"{value:.4g}") for name, value in long.items()},
        "growth": {name: round(long[name] / short[name], 1) for name in short if name != "logprob_gap"},
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
