"""Train DPO, KTO and a reward model on one batch, in TRL and here, and compare each step's loss and time."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import MODEL
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.data.preferences import Preferences
from rlvr.models.chat import ChatFormat
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.models.hardware import Hardware
from rlvr.models.loading import load_scalar_model
from rlvr.rollout.config import RolloutConfig
from rlvr.rollout.imitation import imitate, whole_answers
from rlvr.training.config import TrainConfig
from rlvr.training.learner import Learner
from rlvr.training.packing import path_of
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Task
from templates.preference.pairs import front_desk

PAIRS, STEPS, LR = 6, 4, 2e-6
LOSSES = {"DPO": "dpo", "KTO": "kto", "Reward": "bradley_terry"}


def trl_rows(trainer: str, chat: ChatFormat, tasks: list[Task]) -> list[dict[str, Any]]:
    """Write examples so that TRL has our tokens. From messages, it would train on a line break as well."""
    rows = []
    for task in tasks:
        if trainer == "Reward":
            rows.append(
                {side: t["messages"] for side, t in zip(("chosen", "rejected"), task.reference, strict=True)}
            )
            continue
        first, *other = (talk["messages"][-1]["content"] for talk in task.reference)
        label = task.reference[0]["label"] > 0
        row = {"chosen": first, "rejected": other[0]} if other else {"completion": first, "label": label}
        rows.append({"prompt": chat.text(task.messages)} | row)
    return rows


def ours(
    spec: TrainerSpec, chat: ChatFormat, tasks: list[Task], hardware: Hardware
) -> dict[str, list[float]]:
    """Return each step's loss and time, which includes making the samples."""
    updater, losses, seconds = Updater(Learner(spec, hardware)), [], []
    for step in range(1, STEPS + 1):
        start, pad = time.perf_counter(), chat.tokenizer.pad_token_id
        made = (
            whole_answers(chat, pad, t, n) if spec.scalar else imitate(chat, t, n)
            for n, t in enumerate(tasks)
        )
        losses.append(updater.update([sample for own in made for sample in own], step)["loss"])
        seconds.append(time.perf_counter() - start)
    return {"losses": losses, "seconds": seconds}


def main() -> None:
    """Print a line of JSON for each loss. A time is the median of the steps after the first."""
    files, hardware = fetch_model(ModelConfig(name=MODEL)), Hardware.choose()
    chat, jobs, sides = ChatFormat(files, RolloutConfig()), [], []
    with tempfile.TemporaryDirectory() as folder:
        for part in load_scalar_model(files.folder, torch.float32), chat.tokenizer:
            part.save_pretrained(Path(folder, "scalar"))
        for trainer, loss in LOSSES.items():
            algorithm = AlgorithmConfig(source="preferences", loss={"_target_": loss}, mismatch="none")
            read = Preferences(algorithm.form)
            tasks = [
                own for task in front_desk(PAIRS) for own in read("", {"prompt": task.prompt} | task.metadata)
            ]
            model = Path(folder, "scalar") if algorithm.is_scalar() else files.folder
            sides.append((TrainerSpec(model, TrainConfig(lr=LR), algorithm), tasks))
            job = {
                "trainer": trainer,
                "model": str(model),
                "rows": trl_rows(trainer, chat, tasks),
                "folder": folder,
            }
            jobs.append(job | {"steps": STEPS, "lr": LR, "bf16": hardware.dtype == torch.bfloat16})
        (file := Path(folder, "jobs.json")).write_text(json.dumps(jobs))
        command = ["uv", "run", "--script", str(Path(__file__).with_name("trl_preferences.py")), str(file)]
        subprocess.run(
            command, check=True, stdout=sys.stderr, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        )
        for name, (spec, tasks), theirs in zip(LOSSES, sides, json.loads(file.read_text()), strict=True):
            if order := theirs["order"]:
                tasks.sort(key=lambda task: order.index(path_of(next(imitate(chat, task)))))
            results = {
                side: {
                    "losses": [round(loss, 5) for loss in run["losses"]],
                    "seconds": round(statistics.median(run["seconds"][1:]), 2),
                }
                for side, run in {"trl": theirs, "rlvr": ours(spec, chat, tasks, hardware)}.items()
            }
            print(json.dumps({name: results}), flush=True)


if __name__ == "__main__":
    main()
