"""The part that times TRL's GRPO trainer on the step of the `speed` part.

TRL gets the same weights, tokens and advantages, fp32 master weights and the same compute type. It samples
nothing, and its preparation of the batch is not timed. Equal gradient norms show that the work is the same.
"""

import os
import time
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.gpu_proof_parts.bench import GIB, Bench, require
from benchmarks.gpu_proof_parts.models import choose_hardware, random_model
from benchmarks.gpu_proof_parts.workload import (
    LR,
    TIMED_STEPS,
    Row,
    needs_checkpointing,
    synchronize,
    two_rows,
)

GRAD_NORM_TOLERANCE = 0.05


class StepClock(TrainerCallback):
    """Times each step from the moment its batch is ready."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._start = 0.0

    def restart(self) -> None:
        """Start the step's clock."""
        synchronize()
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Stop it, after the optimizer's step."""
        synchronize()
        self.times.append(time.perf_counter() - self._start)


def trl_speed(bench: Bench) -> None:
    """Time TRL, and compare it with what the `speed` part recorded."""
    rows = two_rows(bench, bench.size.length)
    seconds, grad_norm = time_trl(bench, rows, rows_per_micro_batch=1)
    rate = len(rows) * bench.size.length / seconds
    bench.record(
        tokens_per_second=round(rate),
        first_grad_norm=grad_norm,
        peak_gib=round(torch.cuda.max_memory_allocated() / GIB, 2),
    )

    speed = bench.figures_of("speed")
    ours = {mode: speed[mode] for mode in ("eager", "compiled") if mode in speed}
    for mode, figures in ours.items():  # TRL is not compiled in either comparison.
        bench.record(**{f"rlvr_{mode}_over_trl": round(figures["tokens_per_second"] / rate, 2)})
    for mode, figures in ours.items():
        require(
            abs(figures["first_grad_norm"] - grad_norm) <= GRAD_NORM_TOLERANCE * grad_norm,
            f"The gradients differ: TRL's norm is {grad_norm:.4g}, and ours ({mode}) "
            f"is {figures['first_grad_norm']:.4g}.",
        )


def time_trl(bench: Bench, rows: list[Row], rows_per_micro_batch: int) -> tuple[float, float]:
    """Return the median seconds of TRL's update after the first, and the norm of the first one's gradient."""
    require(find_spec("trl"), "TRL is not installed. Run `uv sync`, or `pip install 'trl>=1.20,<1.21'`.")
    clock = StepClock()
    trainer = _make_trainer(bench, rows, rows_per_micro_batch, clock)
    trainer.train()
    return median(clock.times[1:]), trainer.state.log_history[0]["grad_norm"]


def _make_trainer(bench: Bench, rows: list[Row], rows_per_micro_batch: int, clock: StepClock) -> Any:
    """Set TRL up to train on the fixed rows at every step."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # about rollout_func
    from trl import GRPOConfig, GRPOTrainer  # pyright: ignore[reportPrivateImportUsage] - its imports are lazy

    class TimedTrainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch = super()._generate_and_score_completions(inputs)
            clock.restart()
            return batch

    groups = len({row.group for row in rows})

    def rollout(*_: Any) -> dict[str, Any]:
        return {
            "prompt_ids": [row.prompt for row in rows],
            "completion_ids": [row.reply for row in rows],
            "logprobs": None,
        }

    def reward(*_: Any, **__: Any) -> Any:
        return [row.advantage for row in rows]  # Each group's mean is 0, and they are not scaled.

    config = GRPOConfig(
        output_dir=str(bench.folder / bench.part),
        max_steps=1 + TIMED_STEPS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        num_generations=len(rows) // groups,
        per_device_train_batch_size=rows_per_micro_batch,
        gradient_accumulation_steps=len(rows) // rows_per_micro_batch,
        max_completion_length=bench.size.length,
        scale_rewards="none",
        beta=0.0,
        # On a GPU, transformers would fetch kernels from the hub, and fail without a network.
        model_init_kwargs={"dtype": torch.float32, "use_kernels": False},
        bf16=choose_hardware(bench).dtype == torch.bfloat16,
        use_cpu=bench.size.device == "cpu",
        activation_checkpointing=needs_checkpointing(bench),
        pad_to_multiple_of=None,  # Padding would need a mask, and cost TRL its flash kernel.
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_list([{"prompt": "a"}] * groups * config.max_steps)
    model = str(random_model(bench))
    return TimedTrainer(model, reward, config, prompts, callbacks=[clock], rollout_func=rollout)
