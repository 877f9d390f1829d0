"""Hold DeepSpeed's ZeRO-3 on real ranks against one process on plain rows, in fp32 on tiny models.

Each case takes two steps. The ranks then write a checkpoint, which the one process loads. This prints, for
each case, how far apart the two are: in the loss and the gradient's norm, relative to their size; in Adam's
first moment, which is the gradients' running mean; and in the largest difference of any weight.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from rlvr.training import scorer
from rlvr.training.learner import Learner
from rlvr.training.update import Updater
from rlvr.types import Metrics, Sample
from tests.tiny import (
    PREFERENCES,
    VOCABULARY,
    make_policy,
    on_ranks,
    random_pairs,
    random_samples,
    sample,
    save_model,
    state_of,
)

STEPS = 2
KL = {"kl_coef": 0.1}
TOKENS_PER_CHUNK = 3
"""The head is called many times, and a different number of times on each rank."""


@dataclass(frozen=True)
class Case:
    """A model's family, what it is trained on, and the keys of `train`, with `algorithm` among them."""

    family: str
    samples: list[Sample]
    keys: dict[str, Any] = field(default_factory=dict)

    def learner(self, models: Mapping[str, Path], **more_keys: Any) -> Learner:
        """Make the policy."""
        return make_policy(models[self.family], lr=1e-4, weight_decay=0.1, **self.keys | more_keys)


def groups(count: int) -> list[Sample]:
    """Return `random_samples`, but with twins whose advantages do not cancel.

    Where a gradient is 0 but for rounding, Adam makes a whole step of that, with any back end.
    """
    samples = random_samples(count)
    return [
        replace(each, advantages=[value * 0.8**each.episode for value in each.advantages]) for each in samples
    ]


ALL_WITH_SIGNAL = [each for each in groups(5) if each.group]
"""A group without advantages would have only the KL's gradient, which at the start is rounding too."""
MANY_ROUNDS = {"micro_batch_tokens": 30, "gradient_checkpointing": True}
CASES = {
    "one round": Case("llama", groups(4)),
    "many rounds": Case("qwen3", groups(5), MANY_ROUNDS),
    "ranks without work": Case("llama", [sample([4, 5], [6, 7] * 9), sample([8], [9], 0.0, group=1)]),
    "a mini-batch without signal": Case("llama", groups(2), {"mini_batches": 2}),
    "a reference": Case("qwen2", ALL_WITH_SIGNAL, {"algorithm": KL, "mini_batches": 2, "epochs": 2}),
    "clipped": Case("llama", groups(4), {"max_grad_norm": 0.01}),
    "lora": Case("llama", groups(4), {"algorithm": KL, "lora": {"rank": 3}} | MANY_ROUNDS),
    "experts": Case("qwen3_moe", groups(4), {"micro_batch_tokens": 60}),
    "a hybrid": Case("qwen3_5_text", groups(4), {"micro_batch_tokens": 60}),
    "off the tree": Case("mamba", groups(3), {"micro_batch_tokens": 60}),
    "context": Case(
        "qwen3_5_text", ALL_WITH_SIGNAL, {"parallel": {"context": 2}, "algorithm": KL} | MANY_ROUNDS
    ),
    "dpo": Case("llama", random_pairs(), {"algorithm": PREFERENCES["dpo"], "micro_batch_tokens": 60}),
    "a reward model": Case("llama", random_pairs(), {"algorithm": PREFERENCES["bradley_terry"]}),
}
Run = tuple[str, bool]
"""A case's name, and whether the optimizer is offloaded."""


def train(learner: Learner, case: Case) -> list[Metrics]:
    """Take the steps, and return the metrics of each."""
    updater = Updater(learner)
    return [updater.update(case.samples, step) for step in range(1, STEPS + 1)]


def folder_of(run: Run, parent: Path) -> Path:
    """Return where the ranks leave a run's results."""
    name, offload = run
    return parent / name / ("offloaded" if offload else "on the device")


def train_on_this_rank(runs: Sequence[Run], models: Mapping[str, Path], parent: Path) -> None:
    """Train each run with DeepSpeed, and leave its checkpoint and each rank's metrics."""
    for run in runs:
        name, offload = run
        learner = CASES[name].learner(models, backend="deepspeed", cpu_offload=offload)
        with mock.patch.dict(scorer.LOGITS_PER_CHUNK, cpu=TOKENS_PER_CHUNK * VOCABULARY):
            metrics = train(learner, CASES[name])
        folder = folder_of(run, parent)
        learner.save(folder / "checkpoint")
        (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(metrics))


@contextmanager
def plain_rows() -> Iterator[None]:
    """Give the models that are loaded in the block no fast path."""
    with (
        mock.patch.object(scorer.Scorer, "_probe_layouts"),
        mock.patch.object(scorer.Scorer, "_probe_head"),
    ):
        yield


def differences(run: Run, models: Mapping[str, Path], parent: Path) -> dict[str, float]:
    """Train a run in this process, and return how far from that the ranks' results are."""
    case = CASES[run[0]]
    folder = folder_of(run, parent)
    with plain_rows():
        learner = case.learner(models, parallel={})
    expected_metrics = train(learner, case)
    expected = state_of(learner)
    learner.restore(folder / "checkpoint")
    actual = state_of(learner)

    found = {"loss": 0.0, "grad_norm": 0.0}
    for file in folder.glob("rank-*.json"):
        for ours, theirs in zip(json.loads(file.read_text()), expected_metrics, strict=True):
            for key in found:
                # A policy's loss is a sum of terms near 1 that cancel, so it may be as good as 0.
                found[key] = max(found[key], abs(ours[key] - theirs[key]) / max(1, abs(theirs[key])))

    def joined(state: dict[Any, torch.Tensor], part: str) -> torch.Tensor:
        return torch.cat([tensor.flatten() for (_, kind), tensor in state.items() if kind == part])

    moment = joined(expected, "exp_avg")
    found["gradients"] = ((joined(actual, "exp_avg") - moment).norm() / moment.norm()).item()
    found["weights"] = (joined(actual, "weight") - joined(expected, "weight")).abs().max().item()
    found["steps"] = (joined(actual, "step") - joined(expected, "step")).abs().max().item()
    return found


def main() -> None:
    """Print a line of JSON for each number of ranks and each case, with and without the offload."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    options = parser.parse_args()
    runs = [(name, offload) for name in options.cases for offload in (False, True)]

    with tempfile.TemporaryDirectory() as temporary:
        families = {CASES[name].family for name in options.cases}
        models = {family: save_model(Path(temporary, family), family) for family in families}
        for ranks in options.ranks:
            parent = Path(temporary, str(ranks))
            on_ranks(train_on_this_rank, runs, models, parent, ranks=ranks)
            for run in runs:
                figures = {
                    key: float(f"{value:.1e}") for key, value in differences(run, models, parent).items()
                }
                print(json.dumps({"ranks": ranks, "case": run[0], "offload": run[1]} | figures), flush=True)


if __name__ == "__main__":
    main()
