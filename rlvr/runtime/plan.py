"""All that is checked, fetched and recorded before any weights load. Nothing here imports torch."""

import importlib.util
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlvr.cluster.batch import Submission
from rlvr.cluster.nodes import Nodes
from rlvr.cluster.wrappers import wrapped_python
from rlvr.config.functions import Functions
from rlvr.config.schema import Config
from rlvr.config.stages import Mining, stage_after
from rlvr.config.template import Template, shipped
from rlvr.data.splits import Splits, load_splits
from rlvr.errors import RunError
from rlvr.models.fetch import ModelFiles, model_identity, pinned_commit
from rlvr.rewards.grader import Grader
from rlvr.rewards.judge.fetch import fetch_judge
from rlvr.runs.checkpoints import Checkpoints, saved_steps, seed_random
from rlvr.runs.directory import RunDirectory
from rlvr.runtime.run_paths import container_folders, directory_of, evaluation_hash
from rlvr.runtime.trained_models import find_critics, find_model, trained_model
from rlvr.types import Role, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    """The configs and tokenizers of a run's models, which is enough to size the run."""

    policy: ModelFiles
    judge: ModelFiles | None = None
    critics: dict[Role, ModelFiles] = field(default_factory=dict)

    @classmethod
    def find(cls, config: Config, grader: Grader, known: dict[str, Any]) -> "Models":
        """Download no weights. `known` is the `run.json` of an earlier launch, whose commits are kept."""
        policy = find_model(config, pinned_commit(known, "revision"), weights=False)
        judge = _find_judge(config, grader, known, weights=False)
        return cls(policy, judge, find_critics(config, policy, weights=False))


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start or resume."""

    config: Config
    template: Template
    directory: RunDirectory
    model: ModelFiles
    splits: Splits
    judge: ModelFiles | None = None
    """The judge's model, if the run serves one."""
    replica_jobs: dict[str, Submission] = field(default_factory=dict)
    """The job of each `rollout` and `judge` replica, in a run that was submitted to SLURM."""
    stage_splits: dict[int, Splits] = field(default_factory=dict)
    """The tasks of the stages that have their own."""
    critics: dict[Role, ModelFiles] = field(default_factory=dict)
    """The starting models of the other roles, where those are not the policy's."""
    reward_models: dict[str, ModelFiles] = field(default_factory=dict)
    """By their keys in the config."""
    stage: int = 0
    stage_end: int | None = None
    mining: Mining | None = None

    @classmethod
    def make(cls, config: Config, template: Template) -> "Plan":
        """Fetch the data and the model. Nothing is written to the run directory."""
        grader = Functions.load(config, template).grader
        _check_vllm(config, grader)
        config.tracking.check_installed()
        directory = directory_of(config, template)
        known = directory.identity()
        if known and known.get("evaluation") != evaluation_hash(config, template):
            raise RunError(f"run.dir: {directory.path} holds another run or evaluation. Choose a new folder.")
        name = config.model.name if config.eval.url else model_identity(trained_model(config.model.name))
        if known and known["model"] != name:
            raise RunError(
                f"run.dir: {directory.path} is a run of {known['model']}, not of {name}. "
                "Choose another run.dir."
            )
        seed_random(config.seed)
        splits, stage_splits = load_data(config, template, grader)
        model = find_model(config, pinned_commit(known, "revision"))
        longest = 0 if config.supervised else max(stage.rollout.max_new_tokens for stage in config.by_stage)
        if model.context and longest >= model.context:
            raise RunError(
                f"rollout.max_new_tokens={longest} leaves no room for a prompt "
                f"in the model's context of {model.context} tokens. Lower it."
            )
        judge = _find_judge(config, grader, known)
        pins = known.get("reward_models", {})
        scorers = {
            m.key: m.fetch(pinned_commit(pins.get(m.key, {}), m.files.name)) for m in grader.tools.models
        }
        plan = cls(
            config,
            template,
            directory,
            model,
            splits,
            judge,
            stage_splits=stage_splits,
            critics=find_critics(config, model),
            reward_models=scorers,
        )
        plan.nodes()  # to check the wrappers
        return plan

    def current_stage(self) -> "Plan":
        """Return the plan for the stage that follows the newest checkpoint."""
        if not (stages := self.config.stages):
            return self
        number, end = stage_after(self._saved_step(), stages, self.config.train.steps)
        log.info(f"Stage {number + 1} of {len(stages)}, to step {end}.")
        config, splits = self.config.of_stage(number), self.stage_splits.get(number, self.splits)
        return replace(
            self, config=config, splits=splits, stage=number, stage_end=end, mining=stages[number].mine
        )

    @property
    def last_step(self) -> int:
        """The end of the stage, or of the run."""
        return self.stage_end or self.config.train.steps

    def progress(self) -> int:
        """Return a number that changes with all work that is saved."""
        patterns = ["episodes/eval.jsonl.gz"] if self.config.eval.only else ["mining/stage-*"]
        files = [file for pattern in patterns for file in self.directory.path.glob(pattern)]
        return self._saved_step() + sum(file.stat().st_size for file in files)

    def _saved_step(self) -> int:
        """Return the step of the newest checkpoint."""
        return max(saved_steps(self.directory.checkpoints), default=0)

    def data_hash(self) -> str:
        """Hash the tasks of all the stages."""
        own = self.splits.fingerprint()
        return (
            digest(own, [s.fingerprint() for s in self.stage_splits.values()]) if self.stage_splits else own
        )

    def nodes(self) -> Nodes:
        """Return the means to start this run's ranks and servers."""
        folders = container_folders(
            self.directory, self.template, self.model, self.judge, *self.critics.values()
        )
        scripts, compute = shipped("run_in_venv.sh").parent, self.config.compute
        pythons = {kind: wrapped_python(kind, compute, scripts, folders) for kind in ("trainer", "vllm")}
        return Nodes(
            compute, self.directory.own / "live", self.directory.logs, pythons | {"judge": pythons["vllm"]}
        )

    @property
    def lease(self) -> Path:
        """The file that a head job renews."""
        return self.directory.own / "live" / "lease"

    @property
    def weights(self) -> Path:
        """The folder of the versions that are published for the engines."""
        return self.directory.own / "live" / "weights"

    @property
    def checkpoints(self) -> Checkpoints:
        """The run's checkpoints, for its owner."""
        return Checkpoints(self.directory.own / "checkpoints", self.config.checkpoint)


def load_data(config: Config, template: Template, grader: Grader) -> tuple[Splits, dict[int, Splits]]:
    """Read and check the run's tasks, and those of the stages that have their own."""
    package, settings = template.package, config.eval
    train = not settings.only or settings.split == "train"
    splits = load_splits(config.data, package, settings.sources, form=config.algorithm.form, train=train)
    read, stages = {digest(config.data.train): splits}, {}
    for number, stage in enumerate([] if settings.only else config.by_stage):
        if (key := digest(stage.data.train)) not in read:
            read[key] = splits.trained_on(f"stages.{number}.data.train", stage.data.train, package)
        stages |= {number: read[key]} if read[key] is not splits else {}
    for each in read.values():
        grader.check(each.everything)
    return splits, stages


def _find_judge(
    config: Config, grader: Grader, known: dict[str, Any], *, weights: bool = True
) -> ModelFiles | None:
    """Find the judge's model if the run serves one, at the commit that an earlier launch found."""
    if not grader.needs_served_judge:
        return None
    pinned = pinned_commit(known, "judge_revision") if known.get("judge") == config.judge.model else None
    return fetch_judge(config.judge, pinned, site=config.compute.model_folder, weights=weights)


def _check_vllm(config: Config, grader: Grader) -> None:
    """Refuse a run that needs vLLM in this very environment, which lacks it."""
    compute, wrappers = config.compute, config.compute.wrappers
    elsewhere = wrappers.vllm or (compute.scheduler == "slurm" and (wrappers.head != "venv" or compute.venv))
    for section in config.served(judge=grader.needs_served_judge):
        if section.needs_vllm and not elsewhere and not importlib.util.find_spec("vllm"):
            key = f"{section.vllm.section}.{'replicas needs vLLM' if section.replicas else 'engine=vllm'}"
            raise RunError(f"{key}, but vLLM is not installed. Run `uv sync --extra vllm`.")
