"""Estimate a launch before any weights are downloaded, show the figures, and refuse what cannot fit."""

import logging
from dataclasses import dataclass

from rlvr.config.schema import Config, validate
from rlvr.errors import RunError
from rlvr.launch.estimate.disk import bytes_per_evaluated_task
from rlvr.launch.estimate.fixes import disk_fix, memory_fixes
from rlvr.launch.estimate.host import staging_bytes
from rlvr.launch.estimate.limits import Limits, local_gpu_memory, room_on_disk
from rlvr.launch.estimate.needs import GIB, Need, gib
from rlvr.launch.estimate.peaks import all_needs
from rlvr.launch.estimate.presets import Presets
from rlvr.launch.estimate.workload import Model, Workload
from rlvr.rewards.reward_model import RewardModel
from rlvr.runs.checkpoints import saved_steps
from rlvr.runs.directory import RunDirectory
from rlvr.runtime.plan import Models

log = logging.getLogger(__name__)

SMALL_GPU = 16 * GIB
"""Up to this, a need is not worth a warning about GPUs of unknown size."""
MACHINE_KEYS = {"scheduler", "nodes", "gpus_per_node", "gpu_type", "memory_gb_per_gpu", "partition"}
"""Two launches that agree in these keys of `compute` get the same machines."""
ANYWAY = "These figures are estimates: compute.check_fit=false launches anyway."
UNFAMILIAR = "A model is quantized or of an unfamiliar family, so its size may be far off."
INDENT = 25
LINE_WIDTH = 100


@dataclass(frozen=True)
class Estimate:
    """A launch's needs, beside what it has."""

    workload: Workload
    limits: Limits
    directory: RunDirectory
    needs: list[Need]

    @classmethod
    def make(
        cls,
        config: Config,
        directory: RunDirectory,
        models: Models,
        reward_models: list[RewardModel],
    ) -> "Estimate":
        """Estimate a launch. A model's config that lacks a size raises `UnknownShapeError`."""
        compute = config.compute
        local_gpu = None
        if config.device == "cpu":
            on_gpus = False
        elif compute.scheduler == "slurm":
            on_gpus = compute.gpus_per_node > 0
        else:
            local_gpu = local_gpu_memory()
            on_gpus = bool(config.device == "cuda" or local_gpu or compute.gpu_gb)

        workload = Workload(
            config,
            policy=None if config.eval.url else Model.read(models.policy),
            judge=Model.read(models.judge) if models.judge else None,
            critics={role: Model.read(files) for role, files in models.critics.items()},
            teacher=Model.read(models.teacher) if models.teacher else None,
            reward_models=reward_models,
            on_gpus=on_gpus,
        )
        limits = Limits(compute, on_gpus, local_gpu, room_on_disk(config, directory))
        return cls(workload, limits, directory, all_needs(workload, limits))

    def describe(self) -> str:
        """Return a table of every need, with its parts under it."""
        lines = [f"{self._title()}. Under each peak are its parts, in GiB."]
        width = max(len(need.where) for need in self.needs)
        for need in self.needs:
            lines.append(f"  {need.resource:<11} {gib(need.total):>10} {need.where:<{width}}  {need.outcome}")
            lines += _indented(need.breakdown())
        lines += [f"  {note}" for note in self._notes()]
        return "\n".join(lines)

    def check(self, presets: Presets) -> None:
        """Refuse a launch that cannot fit, and warn of one that may not. Both say what would."""
        self._warn_of_unknown_gpus()
        tight = [need for need in self.needs if not need.fits]
        if not tight:
            return

        lines = [_finding(need) for need in tight]
        if any(need.resource != "disk" for need in tight):
            lines += memory_fixes(self.workload, self.limits, presets)
        if any(need.resource == "disk" for need in tight):
            lines.append(disk_fix(self.workload, self.limits))
        lines += dict.fromkeys(need.advice for need in tight if need.advice)  # Each piece of advice once.

        if any(self._refuses(need) for need in tight):
            raise RunError("\n  ".join(["This run cannot fit.", *lines, ANYWAY]))
        if not self.workload.understood:
            lines.append(UNFAMILIAR)
        log.warning("\n  ".join(["This run may not fit.", *lines]))

    def _title(self) -> str:
        """Say what the estimate is for: the model's size, the number of GPUs, and their layout."""
        workload = self.workload
        title = "Estimate"
        if workload.policy:
            title += f" for {workload.policy.shape.parameters() / 1e9:.2f} billion parameters"
        if not workload.on_gpus:
            return f"{title} without a GPU"

        ranks = workload.config.compute.ranks
        noun = "GPUs" if ranks > 1 else "GPU"
        title += f" on {ranks} {noun}"
        if not workload.training:
            return title

        sizes = workload.config.train.parallel.model_dump()
        settings = [f"{kind}={size}" for kind, size in sizes.items() if size > 1]
        if workload.training.zero3:
            settings.append("DeepSpeed")
        return f"{title} ({', '.join(settings)})" if settings else title

    def _notes(self) -> list[str]:
        """Say what the table leaves out."""
        workload = self.workload
        config = workload.config
        stages = [stage for stage, _ in workload.stages()]
        staging = max(staging_bytes(stage) for stage in stages)

        notes = []
        if not workload.on_gpus:
            notes.append("GPU memory is what the same run would take of a GPU.")
        if staging:
            notes.append(f"With {gib(2 * staging)} of host memory to spare, a checkpoint is staged there.")
        if not config.supervised and config.eval.limit is None:
            each = bytes_per_evaluated_task(stages[-1]) / 2**20
            notes.append(f"Each task of an evaluation adds up to {each:.2f} MiB to the disk.")
        if workload.samples and not config.rollout.max_prompt_tokens:
            notes.append("Without rollout.max_prompt_tokens, prompts count only in a server's cache.")
        if config.supervised and not config.train.max_tokens:
            notes.append("Without train.max_tokens, no example is taken to be longer than a micro-batch.")
        if not workload.understood:
            notes.append(UNFAMILIAR)
        return notes

    def _refuses(self, need: Need) -> bool:
        """Tell whether a need stops the launch."""
        config = self.workload.config
        if not need.cannot_fit or not config.compute.check_fit or not self.workload.understood:
            return False
        if need.resource == "disk":
            return not config.dry_run  # A dry run may be on another machine than the launch.
        return not self._has_trained_here()  # Such a run has shown that it fits.

    def _has_trained_here(self) -> bool:
        """Tell whether the run has saved a checkpoint, and its last launch asked for the same machines."""
        if not saved_steps(self.directory.checkpoints):
            return False
        try:
            before = validate(self.directory.stored_config()).compute
        except (RunError, OSError):
            return False
        now = self.workload.config.compute
        return before.model_dump(include=MACHINE_KEYS) == now.model_dump(include=MACHINE_KEYS)

    def _warn_of_unknown_gpus(self) -> None:
        """Say so if a large need cannot be checked."""
        unchecked = [need for need in self.needs if need.resource == "GPU memory" and need.limit is None]
        largest = max(unchecked, key=lambda need: need.total, default=None)
        if not self.workload.on_gpus or not largest or largest.total <= SMALL_GPU:
            return

        if self.limits.gpu:  # The head job's GPUs are known, so the unknown ones are a replica's.
            advice = "Give it a replica.gpu_type that compute.gpu_memory_gb lists"
        else:
            advice = "Set compute.gpu_memory_gb"
        log.warning(
            f"This run needs {gib(largest.total)} of GPU memory {largest.place}, on GPUs of unknown size. "
            f"{advice}, and the launch will check that."
        )


def _finding(need: Need) -> str:
    """Describe a need that is near its limit, or over it."""
    resource = need.resource[0].upper() + need.resource[1:]  # `capitalize` would spoil "GPU".
    return f"{resource} {need.where}: {gib(need.total)} {need.outcome}: {', '.join(need.breakdown())}."


def _indented(parts: list[str]) -> list[str]:
    """Lay parts out in lines under the table's column of places. No part is split between two."""
    lines: list[str] = []
    for part in parts:
        if lines and len(lines[-1]) + len(part) < LINE_WIDTH:
            lines[-1] += f", {part}"
        else:
            lines.append(" " * INDENT + part)
    return lines
