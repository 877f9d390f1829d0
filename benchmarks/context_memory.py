"""Measure how far context parallelism lowers a rank's memory in an update, on real ranks over gloo.

The ranks train on sequences of one length, first each on its own sequence and then all on each. A peak is the
most bytes in tensors that the update has made, on the fullest rank. Beside the activations it counts the
logits, the buffers of the exchanges, the gradients and the gathered weights. The last two do not shrink, so
the model is narrow, for activations to outweigh them as they do with long sequences at a real size.
"""

import argparse
import json
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.fake_update import TotalsTracker
from rlvr.training.update import Updater
from rlvr.types import Sample
from tests.tiny import make_policy, on_ranks, save_model

VOCABULARY = 1024
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 224,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "max_position_embeddings": 2**17,
}
MODELS = {
    "qwen3": {},
    "qwen3_5_text": {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
REPLY_SHARE = 0.25
"""All the sampled tokens are at the end, and so in the slices of the last ranks."""


def _peak_mib(updater: Updater, length: int) -> float:
    """Update on a sequence for each rank, and return this rank's peak."""
    rng = random.Random(0)
    reply = int(length * REPLY_SHARE)
    samples = []
    for group in range(dist.get_world_size()):
        tokens = rng.choices(range(VOCABULARY), k=length + 1)
        samples.append(Sample(tokens[:-reply], tokens[-reply:], [-8.0] * reply, [1.0] * reply, group, 0))

    updater.passes.budget = length
    tracker = TotalsTracker()
    with tracker:
        updater.update(samples, 1)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] / 2**20


def _measure_on_rank(folder: Path, length: int, checkpointing: bool) -> None:
    """Write this rank's peaks, without context parallelism and with it."""
    warnings.filterwarnings("ignore", "The module hierarchy")
    peaks = []
    for context in (1, dist.get_world_size()):
        policy = make_policy(folder, parallel={"context": context}, gradient_checkpointing=checkpointing)
        peaks.append(_peak_mib(Updater(policy), length))
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(peaks))


def measure(family: str, length: int, ranks: int, *, checkpointing: bool) -> dict[str, float]:
    """Return the peaks with `context=1` and with `context=ranks`, and the share that is saved."""
    with tempfile.TemporaryDirectory() as name:
        folder = save_model(Path(name), family, **SIZES | MODELS[family])
        on_ranks(_measure_on_rank, folder, length, checkpointing, ranks=ranks)
        by_rank = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]

    whole, split = np.max(by_rank, 0).tolist()
    return {"whole_mib": round(whole, 1), "split_mib": round(split, 1), "saved": round(1 - split / whole, 3)}


def main() -> None:
    """Print a line of JSON for each model, with and without gradient checkpointing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, default=4096, help="in each sequence")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()

    for family in options.models:
        for checkpointing in (False, True):
            case = {"model": family, "context": options.ranks, "gradient_checkpointing": checkpointing}
            result = measure(family, options.tokens, options.ranks, checkpointing=checkpointing)
            print(json.dumps(case | result), flush=True)


if __name__ == "__main__":
    main()
