"""Estimate, without a GPU, how many drafted tokens are accepted and how far FP8 moves the probabilities.

vLLM's kernels for both need a GPU, so this imitates them in plain torch, and says nothing of their speed.
Replies are sampled at a temperature of 1, from a model whose linear layers round weights and inputs to FP8.
"""

import argparse
import json
import os
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import GROUP_SIZE, MODEL, questions
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.engines.config import SPECULATION

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
LONGEST_SUFFIX = 24
"""The most tokens that vLLM's suffix decoding matches."""


def in_fp8(values: Tensor) -> Tensor:
    """Round to FP8 with a scale for each row: an output channel of a weight, or a token of an input."""
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return (values / scale).to(torch.float8_e4m3fn).to(values.dtype) * scale


def quantize(model: Any) -> None:
    """Have a model's layers compute as vLLM's `fp8_per_channel` does. The output head stays as it is."""
    for module in model.model.layers.modules():
        if isinstance(module, nn.Linear):
            module.weight.copy_(in_fp8(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: in_fp8(inputs[0]))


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


@torch.no_grad()
def measure(name: str, prompts: int, new_tokens: int) -> dict[str, Any]:
    """Sample groups in FP8, and score them in fp32."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    trainer: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sampler: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    quantize(sampler)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": new_tokens}
    torch.manual_seed(0)

    groups = []
    log_ratios = []
    for question in islice(questions(), prompts):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        inputs = torch.tensor([prompt] * GROUP_SIZE)
        output = sampler.generate(inputs, **sampling, output_logits=True, return_dict_in_generate=True)
        sampled_logits = torch.stack(output.logits, 1)

        replies = []
        for row, logits in zip(output.sequences.tolist(), sampled_logits, strict=True):
            reply = row[len(prompt) :]
            if tokenizer.eos_token_id in reply:
                reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
            replies.append(reply)
            exact = trainer(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
            difference = exact.log_softmax(-1) - logits[: len(reply)].log_softmax(-1)
            log_ratios.append(difference[range(len(reply)), reply])
        groups.append((prompt, replies))

    log_ratio = torch.cat(log_ratios)
    truncated = log_ratio.exp() > AlgorithmConfig.model_fields["mismatch_max"].default
    return {
        "tokens": len(log_ratio),
        "tokens_per_step": tokens_per_step(groups),
        "logprob_gap": round(log_ratio.abs().mean().item(), 3),
        "truncated_weights": round(truncated.float().mean().item(), 4),
    }


def main() -> None:
    """Print a line of JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--new-tokens", type=int, default=128)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    print(json.dumps(measure(options.model, options.prompts, options.new_tokens)), flush=True)


if __name__ == "__main__":
    main()
