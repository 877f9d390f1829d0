"""The parts that launch the grpo template, as a user does, and see it learn from random weights.

The task is to reply in small letters. A random model does so for a tenth of its tokens, so every group has
a spread of rewards. The reward can only rise if the new weights reach the engine at each step.
"""

import os
import string
from collections.abc import Iterator
from importlib.util import find_spec
from statistics import fmean, median

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.gpu_proof_parts.bench import GIB, Bench, SkippedError, require
from benchmarks.gpu_proof_parts.models import BYTE_VOCABULARY, choose_hardware, random_model
from benchmarks.gpu_proof_parts.workload import bytes_outside_torch
from rlvr import Episode, Task
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.launch.main import start
from rlvr.tracking.reading import records
from rlvr.tracking.terminal import logging_to

STEPS = 8
REPLY_TOKENS = 8
FEW_LAYERS = 4
LEAST_GAIN = 0.2
"""From the first step's reward to the mean of the last three. Chance moves it by about 0.02."""
LARGEST_GAP = {"fp32": 1e-3, "bf16": 0.05}

LARGEST_SLEEPING_SHARE = 0.25
"""Of the GPU's memory. A server that is awake has 0.8."""

# Compiling the model and FlashInfer's kernels would take the proof's time. CUDA graphs stay on, since they
# must go on reading the right weights after each sleep and sync.
VLLM_FLAGS = "{max_num_seqs:32,optimization_level:0,compilation_config:{cudagraph_mode:FULL_DECODE_ONLY}}"


def tasks() -> Iterator[Task]:
    """Yield prompts that differ, though the right reply does not."""
    for number in range(100):
        yield Task(f"Say {number}.", reference=str(number))


def small_letters(task: Task, episode: Episode) -> float:
    """Return the share of the reply's tokens that are small letters."""
    return sum(character in string.ascii_lowercase for character in episode.response) / REPLY_TOKENS


def with_embedded_engine(bench: Bench) -> None:
    """Learn with the embedded engine. A few layers have all the kernels, and a small checkpoint."""
    _learn(bench, min(FEW_LAYERS, bench.size.shape["num_hidden_layers"]), ["rollout.engine=embedded"])


def with_vllm(bench: Bench) -> None:
    """Learn with a vLLM server that takes turns with the trainer on one GPU."""
    if not find_spec("vllm"):
        raise SkippedError("vLLM is not installed. `uv sync --extra vllm` adds it.")
    if bench.size.device == "cpu" and not find_spec("vllm_cpu_rig"):
        raise SkippedError("vLLM runs on a CPU only through tests/rigs/vllm-cpu/run.sh.")

    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    overrides = ["rollout.engine=vllm", "rollout.vllm.max_restarts=0", f"rollout.vllm.args={VLLM_FLAGS}"]

    # So small a model would train beside a server that is awake, so look at what the server has given back.
    in_updates = []
    with register_optimizer_step_pre_hook(lambda *_: in_updates.append(bytes_outside_torch())):
        _learn(bench, bench.size.shape["num_hidden_layers"], overrides)
    held = max(in_updates)
    bench.record(outside_trainer_in_update_gib=round(held / GIB, 2))
    if bench.size.device == "cuda":
        limit = LARGEST_SLEEPING_SHARE * torch.cuda.mem_get_info()[1]
        require(held <= limit, f"The server did not sleep: {held / GIB:.0f} GiB were taken in an update.")

    warnings = bench.figures_of(bench.part).get("warnings", [])
    through_disk = any("through the disk" in warning for warning in warnings)
    require(not through_disk, "The weights did not come from the trainer's memory; the warnings say why.")


def _learn(bench: Bench, layers: int, overrides: list[str]) -> None:
    """Train to the end, record the curve, and check it."""
    run = bench.folder / bench.part
    precision = "bf16" if choose_hardware(bench).dtype.itemsize == 2 else "fp32"
    model = random_model(bench, num_hidden_layers=layers, vocab_size=BYTE_VOCABULARY)  # It samples only text.
    settings = {
        "run.dir": f"'{run}'",
        "model.name": f"'{model}'",
        "compute": "local",
        "device": bench.size.device,
        "precision": precision,
        "data.train._target_": f"{__name__}.tasks",
        "data.holdout": 0,
        "reward": f"{__name__}.small_letters",
        "agent.instructions": "null",
        "rollout.prompts_per_step": 4,
        "rollout.group_size": 8,
        "rollout.max_new_tokens": REPLY_TOKENS,
        "train.steps": STEPS,
        "train.lr": bench.size.lr,
        "eval.limit": 0,
        "checkpoint.every": 0,
    }
    template = Template.find("templates.rl.rlvr.grpo")
    config = validate(template.compose([*(f"{key}={value}" for key, value in settings.items()), *overrides]))
    with logging_to():
        start(config, template)

    steps = [line for line in records(run / "metrics.jsonl") if "reward" in line]
    rewards = [line["reward"] for line in steps]
    gap = max(line["logprob_gap"] for line in steps)
    bench.record(
        layers=layers,
        rewards=[round(reward, 3) for reward in rewards],
        logprob_gap=gap,
        step_seconds=round(median(line["seconds"] for line in steps), 3),
        sync_seconds=round(median(line["sync_seconds"] for line in steps), 3),
    )
    last = fmean(rewards[-3:])
    require(last - rewards[0] >= LEAST_GAIN, f"It did not learn: from {rewards[0]:.2f} to {last:.2f}.")
    require(gap <= LARGEST_GAP[precision], f"logprob_gap is {gap:.2g}, too much for {precision}.")
