"""Time a Qwen3.5 update on groups that share a prompt of 1,000 tokens.

The model has Qwen3.5's pattern of three recurrent layers to one of attention, at a small size and with random
weights. To time an older commit, check it out elsewhere and run this file with that as `PYTHONPATH`.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.models.hardware import Hardware
from rlvr.training.config import TrainConfig
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Sample

VOCABULARY = 8192
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def make_samples(groups: int, size: int, prompt_tokens: int, reply_tokens: int) -> list[Sample]:
    """Return groups of random replies, each between half of `reply_tokens` and all of it."""
    rng = random.Random(0)
    samples = []
    for group in range(groups):
        prompt = rng.choices(range(VOCABULARY), k=prompt_tokens)
        for episode in range(size):
            length = rng.randint(reply_tokens // 2, reply_tokens)
            reply = rng.choices(range(VOCABULARY), k=length)
            samples.append(Sample(prompt, reply, [-9.0] * length, [rng.gauss()] * length, group, episode))
    return samples


def main() -> None:
    """Print the medians of some updates, after one to warm up, as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=1)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=1000, help="tokens")
    parser.add_argument("--reply", type=int, default=128, help="the most tokens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()

    hardware = Hardware.choose(precision=options.precision)
    samples = make_samples(options.groups, options.group_size, options.prompt, options.reply)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SIZES)).save_pretrained(
            folder
        )
        spec = TrainerSpec(Path(folder), TrainConfig(lr=0), AlgorithmConfig(mismatch="none"))
        updater = Updater(Learner(spec, hardware))
        metrics = updater.update(samples, 1)

    seconds = []
    cpu_seconds = []
    for _ in range(options.repeats):
        start = time.perf_counter()
        cpu_start = time.process_time()
        updater.update(samples, 1)
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)

    result = {
        "seconds": round(statistics.median(seconds), 2),
        "cpu_seconds": round(statistics.median(cpu_seconds), 2),
        "trained_tokens": metrics["trained_tokens"],
        "grad_norm": metrics["grad_norm"],
        "on": str(hardware),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
