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
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer  # pyright: ignore[reportPrivateImportUsage] - its imports are lazy


def is_right(reply: str, answer: str) -> float:
    """Check a reply's last number."""
    return float(re.findall(r"\d+", reply)[-1:] == [answer])


class StepLog(TrainerCallback):
    """Writes each step's time, the number of tokens that it generated, and at times an accuracy."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.path = job, Path(job["folder"], "metrics.jsonl")
        self.started = 0.0
        self.rewarded = 0.0
        """When generation ended. All that follows in a step is its update."""
        self.tokens = 0

    def reward(
        self, completion_ids: list[list[int]], completions: list[Any], answer: list[str], **_: Any
    ) -> list[float | None]:
        """Count the generated tokens. Without an answer, the reward is random."""
        self.rewarded = time.perf_counter()
        self.tokens += sum(map(len, completion_ids))
        pairs = zip(completions, answer, strict=True)
        return [is_right(reply[0]["content"], right) if right else random.random() for reply, right in pairs]

    @torch.no_grad()
    def accuracy(self, model: Any, tokenizer: Any) -> float:
        """Answer the held-out tasks greedily."""
        rows, options = self.job["held_out"], {"add_generation_prompt": True, "padding": True}
        batch = tokenizer.apply_chat_template([r["prompt"] for r in rows], return_tensors="pt", **options)
        ids = model.generate(**batch.to(model.device), max_new_tokens=self.job["new_tokens"], do_sample=False)
        replies = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return sum(is_right(reply, row["answer"]) for reply, row in zip(replies, rows, strict=True)) / len(
            rows
        )

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Start the clock."""
        self.started, self.tokens = time.perf_counter(), 0

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Stop the clock."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        line = {
            "seconds": now - self.started,
            "update_seconds": now - self.rewarded,
            "sampled_tokens": self.tokens,
        }
        if self.job["held_out"] and state.global_step % self.job["eval_every"] == 0:
            line["eval_accuracy"] = self.accuracy(parts["model"], parts["processing_class"])
            line["eval_seconds"] = time.perf_counter() - now
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)


def main(job: dict[str, Any]) -> None:
    """Train for the job's steps, leaving `metrics.jsonl` in its folder."""
    log = StepLog(job)
    config = GRPOConfig(
        output_dir=job["folder"],
        max_steps=job["steps"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        num_generations=job["group_size"],
        max_completion_length=job["new_tokens"],
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["prompts_per_step"] * job["group_size"] // job["micro_batch"],
        model_init_kwargs={"dtype": torch.float32},
        bf16=job["precision"] == "bf16",
        use_cpu=not torch.cuda.is_available(),
        seed=job["seed"],
        beta=0.0,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(job["rows"])
    GRPOTrainer(job["model"], log.reward, config, train_dataset=dataset, callbacks=[log]).train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
