"""Measure the update's memory at several lengths, on a tiny model with a vocabulary of 150,000."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.models.hardware import Hardware
from rlvr.training.config import TrainConfig
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Sample

VOCABULARY = 150_000


def measure_update(length: int) -> dict[str, float]:
    """Train on one row, half prompt and half reply. Return the peak and the largest allocation, in MiB.

    The figures come from torch's allocator, so they include what its kernels allocate inside.
    """
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, max_position_embeddings=length, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        spec = TrainerSpec(Path(folder), TrainConfig(micro_batch_tokens=length), AlgorithmConfig())
        updater = Updater(Learner(spec, Hardware(torch.device("cpu"), torch.float32)))
        half = length // 2
        tokens = random.Random(0).choices(range(VOCABULARY), k=2 * half)
        sample = Sample(tokens[:half], tokens[half:], [-12.0] * half, [1.0] * half, 0, 0)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            updater.update([sample], 1)
        profiler.export_chrome_trace(f"{folder}/trace.json")
        trace = json.loads(Path(folder, "trace.json").read_text())
    events = [event["args"] for event in trace["traceEvents"] if event["name"] == "[memory]"]
    totals = [event["Total Allocated"] for event in events]
    return {
        "tokens": length,
        "peak_mib": round((max(totals) - min(totals)) / 2**20, 1),
        "largest_allocation_mib": round(max(event["Bytes"] for event in events) / 2**20, 1),
    }


def main() -> None:
    """Print one JSON line for each length."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="*", default=[2_000, 10_000, 20_000])
    for length in parser.parse_args().lengths:
        print(json.dumps(measure_update(length)), flush=True)


if __name__ == "__main__":
    main()
