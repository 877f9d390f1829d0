"""Size a launch before any weights are downloaded, show the figures, and refuse what cannot fit."""

import logging
from dataclasses import dataclass

from rlvr.config.schema import Config, validate
from rlvr.errors import RunError
from rlvr.launch.estimate.cures import disk_cure, memory_cures
from rlvr.launch.estimate.disk import bytes_per_evaluated_task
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
MACHINE = {"scheduler", "nodes", "gpus_per_node", "gpu_type", "memory_gb_per_gpu", "partition"}
ANYWAY = "These figures are estimates: compute.check_fit=false launches anyway."
UNFAMILIAR = "A model is quantized or of an unfamiliar family, so its size may be far off."
INDENT = 25
LINE_WIDTH = 100


@dataclass(frozen=True)
class Estimate:
    """A launch's needs, beside what it has."""

    load: Workload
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
        """Size a launch. A model's config that lacks a size raises `UnknownShapeError`."""
        compute = config.compute
        local_gpu = None
        if config.device == "cpu":
            on_gpus = False
        elif compute.scheduler == "slurm":
            on_gpus = compute.gpus_per_node > 0
        else:
            local_gpu = local_gpu_memory()
            on_gpus = bool(config.device == "cuda" or local_gpu or compute.gpu_gb)
        load = Workload(
            config,
            None if config.eval.url else Model.read(models.policy),
            Model.read(models.judge) if models.judge else None,
            {role: Model.read(files) for role, files in models.critics.items()},
            reward_models,
            on_gpus,
        )
        limits = Limits(compute, on_gpus, local_gpu, room_on_disk(config, directory))
        return cls(load, limits, directory, all_needs(load, limits))

    def describe(self) -> str:
        """Return a table of every need, with its parts under it."""
        load = self.load
        size = f" for {load.policy.shape.parameters() / 1e9:.2f} billion parameters" if load.policy else ""
        ranks = load.config.compute.ranks
        machine = f"on {ranks} GPU{'s' if ranks > 1 else ''}" if load.on_gpus else "without a GPU"
        lines = [f"Estimate{size} {machine}. Under each peak are its parts, in GiB."]
        width = max(len(need.where) for need in self.needs)
        for need in self.needs:
            lines.append(f"  {need.resource:<11} {gib(need.total):>10} {need.where:<{width}}  {need.outcome}")
            lines += _indented(need.breakdown())
        return "\n".join([*lines, *(f"  {note}" for note in self._notes())])

    def check(self, presets: Presets) -> None:
        """Refuse a launch that cannot fit, and warn of one that may not. Both say what would."""
        self._warn_of_unknown_gpus()
        pressing = [need for need in self.needs if not need.fits]
        if not pressing:
            return
        lines = [_finding(need) for need in pressing]
        if any(need.resource != "disk" for need in pressing):
            lines += memory_cures(self.load, self.limits, presets)
        if any(need.resource == "disk" for need in pressing):
            lines.append(disk_cure(self.load, self.limits))
        lines += dict.fromkeys(need.advice for need in pressing if need.advice)
        if any(self._refuses(need) for need in pressing):
            raise RunError("\n  ".join(["This run cannot fit.", *lines, ANYWAY]))
        if not self.load.understood:
            lines.append(UNFAMILIAR)
        log.warning("\n  ".join(["This run may not fit.", *lines]))

    def _notes(self) -> list[str]:
        """Say what the table leaves out."""
        load = self.load
        config = load.config
        stages = [stage for stage, _ in load.stages()]
        notes = []
        if not load.on_gpus:
            notes.append("GPU memory is what the same run would take of a GPU.")
        if staging := max(map(staging_bytes, stages)):
            notes.append(f"With {gib(2 * staging)} of host memory to spare, a checkpoint is staged there.")
        if not config.supervised and config.eval.limit is None:
            each = bytes_per_evaluated_task(stages[-1]) / 2**20
            notes.append(f"Each task of an evaluation adds up to {each:.2f} MiB to the disk.")
        if load.samples and not config.rollout.max_prompt_tokens:
            notes.append("Without rollout.max_prompt_tokens, prompts count only in a server's cache.")
        if config.supervised and not config.train.max_tokens:
            notes.append("Without train.max_tokens, no example is taken to be longer than a micro-batch.")
        if not load.understood:
            notes.append(UNFAMILIAR)
        return notes

    def _refuses(self, need: Need) -> bool:
        """Tell whether a need stops the launch."""
        config = self.load.config
        if not need.cannot_fit or not config.compute.check_fit or not self.load.understood:
            return False
        if need.resource == "disk":
            return not config.dry_run  # A dry run may be on another machine than the launch.
        return not self._has_trained_here()

    def _has_trained_here(self) -> bool:
        """Tell whether the run has saved a checkpoint, and its last launch asked for the same machines."""
        if not saved_steps(self.directory.checkpoints):
            return False
        try:
            before = validate(self.directory.stored_config()).compute
        except (RunError, OSError):
            return False
        return before.model_dump(include=MACHINE) == self.load.config.compute.model_dump(include=MACHINE)

    def _warn_of_unknown_gpus(self) -> None:
        """Say so if a large need cannot be checked."""
        unchecked = [need for need in self.needs if need.resource == "GPU memory" and need.limit is None]
        largest = max(unchecked, key=lambda need: need.total, default=None)
        if not self.load.on_gpus or not largest or largest.total <= SMALL_GPU:
            return
        if self.limits.gpu:
            advice = "Give it a replica.gpu_type that compute.gpu_memory_gb lists"
        else:
            advice = "Set compute.gpu_memory_gb"
        log.warning(
            f"This run needs {gib(largest.total)} of GPU memory {largest.place}, on GPUs of unknown size. "
            f"{advice}, and the launch will check that."
        )


def _finding(need: Need) -> str:
    """Describe a need that is near its limit, or over it."""
    resource = need.resource[0].upper() + need.resource[1:]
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
