# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = ["trl==1.20.0", "torch==2.14.0", "transformers==5.25.1"]
#
# [tool.uv]
# exclude-newer = "2026-12-24T00:00:00Z"
# ///
"""Time TRL's GRPO trainer, in an environment of its own. `vs_trl.py` calls this with a job file."""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer  # pyright: ignore[reportMissingImports] - only in this script's environment


class StepLog(TrainerCallback):
    """Writes each step's time and the number of tokens that it generated."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.started = 0.0
        self.tokens = 0

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        """Count the generated tokens, and give random rewards."""
        self.tokens += sum(map(len, completion_ids))
        return [random.random() for _ in completion_ids]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Start the clock."""
        self.started, self.tokens = time.perf_counter(), 0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Stop the clock."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        line = {"seconds": time.perf_counter() - self.started, "sampled_tokens": self.tokens}
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)


def main(job: dict[str, Any]) -> None:
    """Train for the job's steps, leaving `metrics.jsonl` in its folder."""
    log = StepLog(Path(job["folder"], "metrics.jsonl"))
    config = GRPOConfig(
        output_dir=job["folder"],
        max_steps=job["steps"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        num_generations=job["group_size"],
        max_completion_length=job["new_tokens"],
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=len(job["prompts"]) * job["group_size"] // job["micro_batch"],
        model_init_kwargs={"dtype": torch.float32},
        bf16=job["precision"] == "bf16",
        use_cpu=not torch.cuda.is_available(),
        beta=0.0,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in job["prompts"]]
    dataset = Dataset.from_list(rows)
    GRPOTrainer(job["model"], log.reward, config, train_dataset=dataset, callbacks=[log]).train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
