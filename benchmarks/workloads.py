"""The work that both trainers are timed on."""

import json
import os
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
SHORT_PROMPT_TOKENS = range(64, 92)
LONG_PROMPT_TOKENS = 1021
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 15, "num_attention_heads": 32}
"""The sizes that give `random_model` a billion parameters."""


@dataclass(frozen=True)
class Workload:
    """The size of one step, and the micro-batch size at which TRL ran it fastest."""

    prompts: int
    new_tokens: int
    trl_micro_batch: int


WORKLOADS = {
    "short": Workload(prompts=4, new_tokens=128, trl_micro_batch=8),
    "long": Workload(prompts=2, new_tokens=32, trl_micro_batch=2),
}


def random_reward(task: object, episode: object) -> float:
    """Give every episode another reward, so that no group can be skipped."""
    return random.random()


def last_number(task: Any, episode: Any) -> float:
    """Pay for a reply's last number even if the reply is cut off, as the reward in `trl_side.py` does."""
    return float(re.findall(r"\d+", episode.response)[-1:] == [task.reference])


def random_model(folder: Path, **sizes: int) -> Path:
    """Save a model with the real one's tokenizer and random weights: tiny, unless `sizes` say otherwise."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tiny = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = tiny | sizes
    sizes |= {"num_key_value_heads": max(1, sizes["num_attention_heads"] // 4)}
    sizes |= {"head_dim": sizes["hidden_size"] // sizes["num_attention_heads"]}
    config: dict[str, Any] = AutoConfig.from_pretrained(MODEL).to_dict() | sizes
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16).save_pretrained(
        folder
    )
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def gsm8k_file() -> Path | None:
    """Return GSM8K's training file if RLVR_TEST_DATA has it."""
    path = Path(os.environ.get("RLVR_TEST_DATA", ""), "gsm8k", "train.jsonl")
    return path if path.is_file() else None


def questions() -> Iterator[str]:
    """Yield GSM8K's questions, or without that file, generated ones of a similar length."""
    if path := gsm8k_file():
        yield from (json.loads(line)["question"] for line in path.read_text().splitlines())
        return
    for rng in map(random.Random, count()):
        days = " ".join(f"On day {day} a shop sells {rng.randint(10, 99)} pens." for day in (1, 2, 3))
        yield f"{days} How many does it sell in all? Explain each step."


def make_prompts(name: str, tokenizer: Any) -> list[str]:
    """Return one step's user messages; their lengths count the chat template."""

    def length(text: str) -> int:
        chat = [{"role": "user", "content": text}]
        return len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])

    source = questions()
    if name == "short":
        fitting = (text for text in source if length(text) in SHORT_PROMPT_TOKENS)
        return list(islice(fitting, WORKLOADS[name].prompts))
    prompts = []
    for _ in range(WORKLOADS[name].prompts):
        ids = tokenizer.encode(" ".join(islice(source, 40)))
        while length(tokenizer.decode(ids)) > LONG_PROMPT_TOKENS:
            del ids[0]
        prompts.append(tokenizer.decode(ids))
    return prompts
