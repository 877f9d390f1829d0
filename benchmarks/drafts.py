"""Estimate, without a GPU, how many tokens a decoding step yields with drafts.

vLLM's kernels are too slow on a CPU for a real model. So this samples replies without drafts, at a
temperature of 1, and replays them with each method's search. It says nothing of the time that a step takes.
"""

import argparse
import json
import os
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import GROUP_SIZE, MODEL, questions
from rlvr.engines.config import SPECULATION

LONGEST_SUFFIX = 24
"""The most tokens that vLLM's suffix decoding matches."""


def draft(context: str, corpus: str, matches: range, tokens: int) -> str:
    """Return what last followed the longest end of the context to occur before. Characters are tokens."""
    earlier = corpus + context
    for length in reversed(matches):
        found = earlier.rfind(context[-length:], 0, -1)
        if found >= 0:
            return earlier[found + length :][:tokens]
    return ""


def steps_taken(prompt: str, reply: str, corpus: str, matches: range, tokens: int) -> int:
    """Count the steps of decoding with drafts. A drafted token is accepted just if it is the one sampled."""
    done = 0
    steps = 0
    while done < len(reply):
        drafted = draft(prompt + reply[:done], corpus, matches, tokens)
        done += len(os.path.commonprefix([drafted, reply[done:]])) + 1  # noqa: RUF071 - these are no paths
        steps += 1
    return steps


def tokens_per_step(groups: Sequence[tuple[list[int], list[list[int]]]]) -> dict[str, float]:
    """Replay prompts and their replies with each method. For `suffix`, all siblings count as finished."""
    ngram = SPECULATION["ngram"]
    ngram_matches = range(ngram["prompt_lookup_min"], ngram["prompt_lookup_max"] + 1)
    suffix_matches = range(1, LONGEST_SUFFIX + 1)
    suffix_tokens = SPECULATION["suffix"]["num_speculative_tokens"]

    tokens = 0
    steps = {"ngram": 0, "suffix": 0}
    for prompt_ids, reply_ids in groups:
        prompt = "".join(map(chr, prompt_ids))
        replies = ["".join(map(chr, ids)) for ids in reply_ids]
        for index, reply in enumerate(replies):
            siblings = "".join(replies[:index] + replies[index + 1 :])
            tokens += len(reply)
            steps["ngram"] += steps_taken(prompt, reply, "", ngram_matches, ngram["num_speculative_tokens"])
            steps["suffix"] += steps_taken(prompt, reply, siblings, suffix_matches, suffix_tokens)
    return {method: round(tokens / count, 2) for method, count in steps.items()}


def measure(name: str, prompts: int, new_tokens: int) -> dict[str, Any]:
    """Sample a group for each of some questions, and replay them."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": new_tokens}
    torch.manual_seed(0)

    groups = []
    for question in islice(questions(), prompts):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        replies = []
        for row in model.generate(torch.tensor([prompt] * GROUP_SIZE), **sampling).tolist():
            reply = row[len(prompt) :]
            if tokenizer.eos_token_id in reply:
                reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
            replies.append(reply)
        groups.append((prompt, replies))

    tokens = sum(len(reply) for _, replies in groups for reply in replies)
    return {"tokens": tokens, "tokens_per_step": tokens_per_step(groups)}


def main() -> None:
    """Print a line of JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=256)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    print(json.dumps(measure(options.model, options.prompts, options.new_tokens)), flush=True)


if __name__ == "__main__":
    main()
