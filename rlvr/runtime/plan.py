"""The plan of a run: all that is checked and fetched before any weights are loaded.

A launch makes the plan where there is a network, and a job gets it as a pickle. So the job can run offline,
and most mistakes are found before the queue. Nothing here imports torch, since it runs on login nodes.
"""

import importlib.util
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlvr.cluster.batch import Submission
from rlvr.cluster.nodes import Nodes
from rlvr.cluster.wrappers import check_sglang_venv, wrapped_python
from rlvr.config.functions import Functions
from rlvr.config.schema import Config
from rlvr.config.stages import Mining, stage_after
from rlvr.config.template import Template, shipped
from rlvr.data.splits import Splits, load_splits
from rlvr.errors import RunError
from rlvr.models.fetch import ModelFiles, model_identity, pinned_commit
from rlvr.models.vision_families import why_no_images
from rlvr.rewards.grader import Grader
from rlvr.rewards.judge.fetch import fetch_judge
from rlvr.runs.checkpoints import Checkpoints, saved_steps, seed_random
from rlvr.runs.directory import RunDirectory
from rlvr.runtime.run_paths import container_folders, directory_of, evaluation_hash
from rlvr.runtime.teacher_files import find_teacher
from rlvr.runtime.trained_models import find_critics, find_model, trained_model
from rlvr.training.routing.families import check_replayable
from rlvr.types import Role, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    """The configs and tokenizers of a run's models, which is enough to estimate the run's memory."""

    policy: ModelFiles
    judge: ModelFiles | None = None
    critics: dict[Role, ModelFiles] = field(default_factory=dict)
    teacher: ModelFiles | None = None

    @classmethod
    def find(cls, config: Config, grader: Grader, known: dict[str, Any]) -> "Models":
        """Find the models without downloading their weights.

        Args:
            config: The run's config.
            grader: Tells whether the run serves a judge.
            known: The `run.json` of an earlier launch, whose hub commits are kept. Empty for a new run.
        """
        policy = find_model(config, pinned_commit(known, "revision"), weights=False)
        judge = _find_judge(config, grader, known, weights=False)
        critics = find_critics(config, policy, weights=False)
        teacher = find_teacher(config, policy, known, weights=False)
        return cls(policy, judge, critics, teacher)


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start or resume: its config, its tasks and the files of its models."""

    config: Config
    template: Template
    directory: RunDirectory
    model: ModelFiles
    """The policy's starting model."""
    splits: Splits
    """The training and evaluation tasks."""
    judge: ModelFiles | None = None
    """The judge's model, if the run serves one."""
    replica_jobs: dict[str, Submission] = field(default_factory=dict)
    """The job of a replica, by its section of the config, in a run that was submitted to SLURM."""
    stage_splits: dict[int, Splits] = field(default_factory=dict)
    """The tasks of the stages that have their own, by the stage's index."""
    critics: dict[Role, ModelFiles] = field(default_factory=dict)
    """The starting models of the other roles, where those are not the policy's."""
    reward_models: dict[str, ModelFiles] = field(default_factory=dict)
    """The files of the reward models, by their keys in the config."""
    teacher: ModelFiles | None = None
    launch_folder: Path | None = None
    """The private folder `jobs/N/`, in a run that was submitted to SLURM. All its attempts share it."""
    short_of_room: bool = False
    """Whether earlier attempts have found the disk too small for one more checkpoint."""
    all_stages: tuple[Config, ...] = ()
    """In the plan of one stage, the config of every stage. The same servers serve them all."""
    stage: int = 0
    """The index of the stage that this plan is for. `current_stage` sets this and the next two."""
    stage_end: int | None = None
    """The step at which that stage ends."""
    mining: Mining | None = None
    """How that stage filters its tasks first, if it does."""

    @classmethod
    def make(cls, config: Config, template: Template) -> "Plan":
        """Check a config, and fetch its data and models. Nothing is written to the run directory."""
        # The cheap checks come before any download.
        grader = Functions.load(config, template).grader
        _check_vllm(config, grader)
        if config.uses_sglang(judge=grader.needs_served_judge):
            check_sglang_venv(config.compute)
        config.tracking.check_installed()
        directory = directory_of(config, template)
        known = directory.identity()
        _check_same_run(config, template, directory, known)

        seed_random(config.seed)  # A function that makes tasks may use the global generators.
        splits, stage_splits = load_data(config, template, grader)

        model = find_model(config, pinned_commit(known, "revision"))
        _check_context(config, model)
        _check_sees_images(config, model, [splits, *stage_splits.values()])
        if config.replays_routers:
            check_replayable(model)
        judge = _find_judge(config, grader, known)
        reward_models = _fetch_reward_models(grader, known)
        critics = find_critics(config, model)
        teacher = find_teacher(config, model, known)

        plan = cls(
            config,
            template,
            directory,
            model,
            splits,
            judge,
            stage_splits=stage_splits,
            critics=critics,
            reward_models=reward_models,
            teacher=teacher,
        )
        plan.nodes()  # This refuses a wrapper whose script, environment or image is missing.
        return plan

    def current_stage(self) -> "Plan":
        """Return the plan for the stage that follows the newest checkpoint, with that stage's config."""
        stages = self.config.stages
        if not stages:
            return self

        index, end = stage_after(self._saved_step(), stages, self.config.train.steps)
        log.info(f"Stage {index + 1} of {len(stages)}, to step {end}.")
        return replace(
            self,
            config=self.config.of_stage(index),
            splits=self.stage_splits.get(index, self.splits),
            all_stages=tuple(self.config.by_stage),
            stage=index,
            stage_end=end,
            mining=stages[index].mine,
        )

    @property
    def last_step(self) -> int:
        """The step at which the stage ends, or without stages, the run."""
        return self.stage_end or self.config.train.steps

    def _saved_step(self) -> int:
        """Return the step of the newest checkpoint, or 0 without one."""
        return max(saved_steps(self.directory.checkpoints), default=0)

    def data_hash(self) -> str:
        """Hash the tasks of all the stages, so that a resume notices if the data has changed."""
        fingerprint = self.splits.fingerprint()
        if not self.stage_splits:
            return fingerprint
        stage_fingerprints = [splits.fingerprint() for splits in self.stage_splits.values()]
        return digest(fingerprint, stage_fingerprints)

    def nodes(self) -> Nodes:
        """Return the run's nodes, on which its ranks and servers are started, each kind in its wrapper."""
        compute = self.config.compute
        models = [self.model, self.judge, self.teacher, *self.critics.values()]
        folders = container_folders(self.directory, self.template, *models)
        scripts = shipped("run_in_venv.sh").parent

        # Each kind of job, and its wrapper.
        policy_engine = self.config.rollout.server.engine
        wrappers = {"trainer": "trainer", policy_engine: policy_engine, "teacher": "vllm"}
        if self.judge:
            wrappers["judge"] = self.config.judge.server.engine
        pythons = {kind: wrapped_python(key, compute, scripts, folders) for kind, key in wrappers.items()}
        return Nodes(compute, self.directory.own / "live", self.directory.logs, pythons)

    @property
    def weights(self) -> Path:
        """The folder of the weight versions that are published for the engines."""
        return self.directory.own / "live" / "weights"

    @property
    def checkpoints(self) -> Checkpoints:
        """The run's checkpoints. Only the process that owns the run sees them through this."""
        config = self.config.checkpoint.model_copy(update={"keep_last": self.config.keep_last})
        return Checkpoints(self.directory.own / "checkpoints", config, short_of_room=self.short_of_room)


def load_data(config: Config, template: Template, grader: Grader) -> tuple[Splits, dict[int, Splits]]:
    """Read the run's tasks, and check that the reward can grade them.

    Returns:
        The run's splits, and by their index, those of the stages that have training data of their own.
    """
    package = template.package
    needs_train = not config.eval.only or config.eval.split == "train"
    splits = load_splits(
        config.data, package, config.eval.sources, form=config.algorithm.form, train=needs_train
    )

    # A source that several stages name is read once.
    by_source = {digest(config.data.train): splits}
    stage_splits = {}
    stages = [] if config.eval.only else config.by_stage
    for index, stage in enumerate(stages):
        source = digest(stage.data.train)
        if source not in by_source:
            by_source[source] = splits.trained_on(f"stages.{index}.data.train", stage.data, package)
        if by_source[source] is not splits:
            stage_splits[index] = by_source[source]

    for source_splits in by_source.values():
        tasks = source_splits.everything
        grader.check(tasks)
        if config.algorithm.form == "tasks":  # In the other forms, a reference is what is trained on.
            grader.report_unreadable(tasks)
    return splits, stage_splits


def _check_same_run(
    config: Config, template: Template, directory: RunDirectory, known: dict[str, Any]
) -> None:
    """Refuse a directory whose `run.json`, `known`, is of another evaluation or another model."""
    if known and known.get("evaluation") != evaluation_hash(config, template):
        raise RunError(f"run.dir: {directory.path} holds another run or evaluation. Choose a new folder.")

    name = config.model.name
    if not config.eval.url:
        name = model_identity(trained_model(name))
    if known and known["model"] != name:
        raise RunError(
            f"run.dir: {directory.path} is a run of {known['model']}, not of {name}. Choose another run.dir."
        )


def _check_context(config: Config, model: ModelFiles) -> None:
    """Refuse replies that could fill the model's whole context."""
    if config.supervised:
        return
    longest_reply = max(stage.rollout.max_new_tokens for stage in config.by_stage)
    if model.context and longest_reply >= model.context:
        raise RunError(
            f"rollout.max_new_tokens={longest_reply} leaves no room for a prompt "
            f"in the model's context of {model.context} tokens. Lower it."
        )


def _check_sees_images(config: Config, model: ModelFiles, all_splits: list[Splits]) -> None:
    """Refuse tasks with images for a model that reads only text."""
    if model.vision or config.eval.url:
        return
    for splits in all_splits:
        place = splits.everything.place_of_image()
        if place:
            raise RunError(
                f"{place}: the row has an image, but {why_no_images(model.family)} "
                "To leave the images out, give the source columns={images: null}."
            )


def _find_judge(
    config: Config, grader: Grader, known: dict[str, Any], *, weights: bool = True
) -> ModelFiles | None:
    """Find the judge's model if the run serves one, at the commit that an earlier launch found."""
    if not grader.needs_served_judge:
        return None
    pinned = None
    if known.get("judge") == config.judge.model:
        pinned = pinned_commit(known, "judge_revision")
    return fetch_judge(config.judge, pinned, site=config.compute.model_folder, weights=weights)


def _fetch_reward_models(grader: Grader, known: dict[str, Any]) -> dict[str, ModelFiles]:
    """Fetch each reward model, at the commit that an earlier launch found. Return them by config key."""
    known_models = known.get("reward_models", {})
    files = {}
    for model in grader.tools.models:
        pinned = pinned_commit(known_models.get(model.key, {}), model.files.name)
        files[model.key] = model.fetch(pinned)
    return files


def _check_vllm(config: Config, grader: Grader) -> None:
    """Refuse a run that needs vLLM in this very environment, which lacks it."""
    compute = config.compute
    head_runs_elsewhere = compute.scheduler == "slurm" and (compute.wrappers.head != "venv" or compute.venv)
    if compute.wrappers.vllm or head_runs_elsewhere:
        return  # The servers may get another environment, which this process cannot look into.

    for section in config.served(judge=grader.needs_served_judge):
        needs_vllm = section.needs_servers and section.server.engine == "vllm"
        if needs_vllm and not importlib.util.find_spec("vllm"):
            cause = "replicas needs vLLM" if section.replicas else "engine=vllm"
            raise RunError(
                f"{section.server.section}.{cause}, but vLLM is not installed. Run `uv sync --extra vllm`."
            )
