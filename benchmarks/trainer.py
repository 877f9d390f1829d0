"""Time the update on any device, beside plain transformers: tokens a second, and the share of peak FLOPs."""

import argparse
import gc
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.workloads import MODEL
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.launch.estimate import count_parameters
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.models.hardware import Hardware
from rlvr.models.loading import load_model
from rlvr.training.config import TrainConfig
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Sample


def median_seconds(work: Callable[[], object], hardware: Hardware, repeats: int = 3) -> float:
    """Time some work, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if hardware.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measured_peak(hardware: Hardware) -> float:
    """Return the FLOPs a second of a large matrix product."""
    size = 2048 if hardware.device.type == "cpu" else 16384
    matrix = torch.randn(size, size, device=hardware.device, dtype=hardware.dtype)
    return 2 * size**3 / median_seconds(lambda: matrix @ matrix, hardware, 9)


def ours(folder: Path, samples: list[Sample], train: TrainConfig, hardware: Hardware) -> float:
    """Time our update."""
    updater = Updater(Learner(TrainerSpec(folder, train, AlgorithmConfig(mismatch="none")), hardware))
    return median_seconds(lambda: updater.update(samples, 1), hardware)


def plain(folder: Path, samples: list[Sample], train: TrainConfig, hardware: Hardware) -> float:
    """Time transformers' own loss on rows, with the same weights, optimizer and tokens in a pass."""
    model = load_model(folder, torch.float32).to(hardware.device).train()
    if train.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), train.lr, fused=True)
    rows = torch.tensor([s.prompt_ids + s.sampled_ids for s in samples], device=hardware.device)

    def step() -> None:
        for batch in rows.split(max(1, train.micro_batch_tokens // rows.shape[1])):
            with hardware.autocast():
                loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, hardware)


def main() -> None:
    """Print one line of JSON. No tokens are shared, and all are trained, so both sides do the same work."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--length", type=int, default=512, help="of a row")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--micro-batch-tokens", type=int, default=4096)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--compile", action="store_true", help="on our side")
    parser.add_argument("--peak-tflops", type=float, help="default: what a large matrix product reaches")
    options, hardware, rng = parser.parse_args(), Hardware.choose(), random.Random(0)

    files, length = fetch_model(ModelConfig(name=options.model)), options.length
    config, peak = files.text_config, 1e12 * (options.peak_tflops or 0) or measured_peak(hardware)
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    attention = config["num_hidden_layers"] * config["num_attention_heads"] * head * length  # causal
    flops = 6 * (count_parameters(config | {"tie_word_embeddings": True}) + attention)
    rows = [rng.choices(range(config["vocab_size"]), k=length) for _ in range(options.rows)]
    samples = [
        Sample(r[:1], r[1:], [0.0] * (length - 1), [1.0] * (length - 1), n, 0) for n, r in enumerate(rows)
    ]
    train = TrainConfig(
        micro_batch_tokens=options.micro_batch_tokens,
        gradient_checkpointing=options.checkpointing,
        compile=options.compile,
    )
    results: dict[str, object] = {"on": str(hardware), "peak_tflops": round(peak / 1e12, 3)}
    for name, side in {"rlvr": ours, "transformers": plain}.items():
        try:
            rate = options.rows * length / side(files.folder, samples, train, hardware)
            results[name] = {
                "tokens_per_second": round(rate, 1),
                "share_of_peak": round(rate * flops / peak, 3),
            }
        except torch.OutOfMemoryError:
            results[name] = "out of memory"
        gc.collect()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
