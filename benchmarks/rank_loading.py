"""Measure a rank's peak host memory while it loads a model: by shards, and whole, as a quantized one loads.

The ranks are real, and on the CPU, so the figures include the shard and the start-up probes' layers. With
GPUs, those are on the GPU. The optimizer's state comes later, and is left out.
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from benchmarks.instant import peak_gib
from benchmarks.workloads import random_model
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.models.hardware import Hardware
from rlvr.training.config import TrainConfig
from rlvr.training.fsdp import FsdpBackend
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}


def load(rank: int, ranks: int, model: Path, store: Path, whole: bool) -> None:
    """Be one rank. The first prints its figures."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    spec = TrainerSpec(model, TrainConfig(), AlgorithmConfig())
    process = psutil.Process()
    before = process.memory_info().rss / 2**30
    start = time.perf_counter()
    forced: Any = mock.patch("rlvr.models.deferred._why_whole", return_value="this is the comparison")
    with forced if whole else nullcontext(), mock.patch.object(FsdpBackend, "_make_optimizer"):
        learner = Learner(spec, Hardware(torch.device("cpu"), torch.float32))
    figures = {
        "model_gib": sum(weight.nbytes for weight in learner.weights.values()) / 2**30,
        "added_peak_gib": peak_gib() - before,
        "seconds": time.perf_counter() - start,
    }
    if rank == 0:
        rounded = {name: round(value, 2) for name, value in figures.items()}
        print(json.dumps({"whole" if whole else "shards": rounded}), flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    """Print a line of JSON for each way of loading."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=28, help="of 15 million parameters each")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(Path(folder, "model"), **SIZES, num_hidden_layers=options.layers)
        for whole in (True, False):
            arguments = (options.ranks, model, Path(folder, f"store-{whole}"), whole)
            torch.multiprocessing.spawn(load, arguments, options.ranks)  # pyright: ignore[reportPrivateImportUsage]


if __name__ == "__main__":
    main()
