"""Time the update on episodes of eight turns: as a token tree, and with one row for each call."""

import json
import random
import statistics
import time
from dataclasses import replace

from benchmarks.workloads import MODEL
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.models.hardware import Hardware
from rlvr.training.config import TrainConfig
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Sample

TURNS, PROMPT, REPLY, RESULT = 8, 200, 30, 50


def episode() -> list[Sample]:
    """Return the calls of one episode, of random tokens."""
    rng, samples = random.Random(0), []
    context = rng.choices(range(100, 40000), k=PROMPT)
    for _ in range(TURNS):
        reply = rng.choices(range(100, 40000), k=REPLY)
        samples.append(Sample(context, reply, [0.0] * REPLY, [1.0] * REPLY, 0, 0))
        context = context + reply + rng.choices(range(100, 40000), k=RESULT)
    return samples


def main() -> None:
    """Print each side's median of three updates after one to warm up, taken in turn."""
    folder, hardware, calls = fetch_model(ModelConfig(name=MODEL)).folder, Hardware.choose(), episode()
    sides = {}
    for name, budget in {"tree": 4096, "rows": 1}.items():  # A budget of 1 gives each row a pass, unpadded.
        spec = TrainerSpec(
            folder, TrainConfig(lr=0, micro_batch_tokens=budget), AlgorithmConfig(mismatch="none")
        )
        sides[name] = Updater(Learner(spec, hardware))
    # As episodes of their own, the calls are not joined into one row.
    samples = {"tree": calls, "rows": [replace(call, episode=turn) for turn, call in enumerate(calls)]}
    sides["rows"].learner.scorer.tree = False
    sides["rows"].learner.scorer.model.set_attn_implementation("sdpa")
    seconds, results = {name: list[float]() for name in sides}, {}
    for _ in range(4):
        for name, updater in sides.items():
            start, metrics = time.perf_counter(), updater.update(samples[name], 1)
            seconds[name].append(time.perf_counter() - start)
            results[name] = {key: metrics[key] for key in ("trained_tokens", "grad_norm")}
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    results = {name: result | {"seconds": round(medians[name], 2)} for name, result in results.items()}
    print(
        json.dumps(
            results | {"times_as_fast": round(medians["rows"] / medians["tree"], 2), "on": str(hardware)}
        )
    )


if __name__ == "__main__":
    main()
