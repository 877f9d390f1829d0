"""Refuse a `train.parallel` or a `train.backend` that cannot work, and say what would.

The ranks check their models too, but only after the queue. This reads their configs, and imports no torch.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from rlvr.config.schema import Config
from rlvr.errors import RunError
from rlvr.launch.vision import check_vision
from rlvr.models.fetch import ModelFiles
from rlvr.models.shape import Shape, UnknownShapeError
from rlvr.runtime.plan import Models
from rlvr.training.config import ParallelConfig, TrainConfig
from rlvr.training.families import EXPERT_FAMILIES, TENSOR_FAMILIES

KINDS = ("context", "tensor", "expert")
"""The keys under `train.parallel`."""
POLICY = "the policy"


@dataclass(frozen=True)
class Layouts:
    """The layouts that one run's ranks and models allow."""

    train: TrainConfig
    ranks: int
    shapes: Mapping[str, Shape]
    """The models that the ranks hold in any stage, by what a message calls them. It may lack unknown ones."""

    def objection(self, layout: ParallelConfig) -> str | None:
        """Return the first reason why a layout cannot work, as a sentence, or None if it can."""
        return next(self._objections(layout), None)

    def working(self) -> list[ParallelConfig]:
        """List the layouts that work, those first in which the fewest ranks share a micro-batch."""
        sizes = [size for size in range(1, self.ranks + 1) if self.ranks % size == 0]
        layouts = [
            ParallelConfig(context=context, tensor=tensor, expert=expert)
            for context, tensor, expert in itertools.product(sizes, repeat=3)
        ]
        # Tensor ranks talk in every layer, and context ranks only around attention.
        layouts.sort(key=lambda each: (each.context * each.tensor, each.tensor, each.expert))
        return [layout for layout in layouts if not self.objection(layout)]

    def check(self) -> None:
        """Refuse the run's own layout if it cannot work, and name values that do."""
        objection = self.objection(self.train.parallel)
        if objection:
            raise RunError(f"{objection} {self._cure()}")

    def _cure(self) -> str:
        """Name the values that work for each key that is enough to change, or else the nearest layout."""
        given = self.train.parallel
        working = self.working()  # One without any splitting always works.

        choices = []
        for kind in KINDS:
            sizes = [getattr(layout, kind) for layout in working if _differences(layout, given) == [kind]]
            if sizes:
                choices.append(f"train.parallel.{kind} to {_either(sorted(sizes))}")
        if choices:
            return f"Set {'; or '.join(choices)}."

        def distance(layout: ParallelConfig) -> tuple[int, int]:
            apart = sum(abs(getattr(layout, kind) - getattr(given, kind)) for kind in KINDS)
            return len(_differences(layout, given)), apart

        nearest = min(working, key=distance)
        keys = [f"train.parallel.{kind}={getattr(nearest, kind)}" for kind in _differences(nearest, given)]
        return f"The nearest layout that works has {' '.join(keys)}."

    def _objections(self, layout: ParallelConfig) -> Iterator[str]:
        """Yield the reasons against a layout: first those that no other number of GPUs would mend."""
        yield from self._against_pairs(layout)

        policy = self.shapes.get(POLICY)
        if layout.expert > 1 and policy and not policy.experts:
            yield f"train.parallel.expert={layout.expert} has no experts to split: the policy is dense."
        for name, shape in self.shapes.items():
            model = f"{name} ({shape.family})"
            if shape.quantized and layout.expert_ranks > 1:
                yield f"Tensor and expert ranks cannot split {model}, which is quantized: use a copy in bf16."
            if shape.tower and layout.expert_ranks > 1:
                yield f"Tensor and expert ranks cannot split {name}, which sees images."
            yield from _against_tensor(layout, shape, model)
            yield from _against_context(layout, shape, model)
            yield from _against_experts(layout, shape, model)

        if not layout.allows(self.ranks):
            keys = " ".join(
                f"{kind}={getattr(layout, kind)}" for kind in _differences(layout, ParallelConfig())
            )
            yield (
                f"train.parallel with {keys} needs a multiple of {layout.fewest_ranks} GPUs, "
                f"and compute.nodes times compute.gpus_per_node gives the trainer {self.ranks}."
            )

    def _against_pairs(self, layout: ParallelConfig) -> Iterator[str]:
        """Yield the reasons that lie in the settings alone."""
        for kind in ("tensor", "expert"):
            if getattr(layout, kind) == 1:
                continue
            if self.train.backend == "deepspeed":
                yield f"train.parallel.{kind} needs train.backend=fsdp2, since ZeRO-3 gathers whole layers."
            if self.train.lora.rank:
                yield f"train.parallel.{kind} cannot split adapters, so it needs train.lora.rank=0."
        if layout.expert > 1 and layout.expert % layout.tensor:
            yield "train.parallel.expert must be 1 or a multiple of train.parallel.tensor."


def _against_tensor(layout: ParallelConfig, shape: Shape, model: str) -> Iterator[str]:
    """Yield the reasons why tensor parallelism cannot split a model."""
    if layout.tensor == 1:
        return
    key = f"train.parallel.tensor={layout.tensor}"
    if shape.family not in TENSOR_FAMILIES:
        yield f"{key} cannot split {model}, only {', '.join(sorted(TENSOR_FAMILIES))}."
    if shape.family == "cohere" and shape.uses_qk_norm:  # It has a norm for each head.
        yield f"{key} cannot split {model}, which has use_qk_norm."
    if shape.heads % layout.tensor:
        yield f"{key} does not divide the {shape.heads} attention heads of {model}."
    if shape.key_heads % layout.tensor and not shape.has_latent_attention:
        yield f"{key} does not divide the {shape.key_heads} key-value heads of {model}."


def _against_context(layout: ParallelConfig, shape: Shape, model: str) -> Iterator[str]:
    """Yield the reasons why context parallelism cannot split a model. Any number of key heads will do."""
    if layout.context == 1:
        return
    key = f"train.parallel.context={layout.context}"
    if not shape.trains_as_tree:
        yield f"{key} needs the token tree, on which {model} does not train."
    if shape.heads % (layout.context * layout.tensor):
        together = f" times tensor={layout.tensor}" if layout.tensor > 1 else ""
        yield f"{key}{together} does not divide the {shape.heads} attention heads of {model}."
    if shape.recurrent_heads % layout.context:
        yield f"{key} does not divide the {shape.recurrent_heads} heads of the recurrent layers of {model}."


def _against_experts(layout: ParallelConfig, shape: Shape, model: str) -> Iterator[str]:
    """Yield the reasons why a mixture's experts cannot be split. Without `expert`, `tensor` splits them."""
    if layout.expert_ranks == 1 or not shape.experts:
        return
    kind = "expert" if layout.expert > 1 else "tensor"
    key = f"train.parallel.{kind}={layout.expert_ranks}"
    if shape.family not in EXPERT_FAMILIES:
        families = ", ".join(sorted(EXPERT_FAMILIES))
        yield f"{key} cannot split the experts of {model}, only those of {families}."
    if shape.experts % layout.expert_ranks:
        yield f"{key} does not divide the {shape.experts} experts of {model}."


def _differences(first: ParallelConfig, second: ParallelConfig) -> list[str]:
    """List the keys in which two layouts differ."""
    return [kind for kind in KINDS if getattr(first, kind) != getattr(second, kind)]


def _either(sizes: list[int]) -> str:
    """Write some numbers as a choice: `1, 2 or 4`."""
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last


def check_layout(config: Config, models: Models | None) -> None:
    """Refuse a layout or a back end that cannot train this run. Without `models`, check what needs none."""
    if config.eval.only:
        return
    train = config.train
    if train.backend == "deepspeed" and train.compile:
        raise RunError("train.compile needs train.backend=fsdp2. Change either.")
    if models:
        check_vision(config, models)

    shapes = {}
    if models and train.parallel != ParallelConfig():
        for name, files in _on_the_ranks(config, models).items():
            try:
                shapes[name] = Shape.read(files)
            except UnknownShapeError as error:
                raise RunError(
                    f"train.parallel cannot split {name}, whose config.json has no {error}. "
                    "Set each key under train.parallel to 1."
                ) from error
    Layouts(train, config.compute.ranks, shapes).check()


def _on_the_ranks(config: Config, models: Models) -> dict[str, ModelFiles]:
    """Name the models that the ranks hold in any stage. Those that start as the policy are left out."""
    held = {POLICY: models.policy}
    for role, files in models.critics.items():
        held[f"the {role.replace('_', ' ')}"] = files
    if models.teacher and not config.models.teacher.replicas:
        held["the teacher"] = models.teacher
    return held


def check_deepspeed_installed(config: Config) -> None:
    """Refuse a run that needs DeepSpeed in this very environment, which lacks it."""
    compute = config.compute
    if config.train.backend != "deepspeed" or config.eval.only:
        return
    head_runs_elsewhere = compute.scheduler == "slurm" and (compute.wrappers.head != "venv" or compute.venv)
    if compute.wrappers.trainer or head_runs_elsewhere:
        return  # The ranks may get another environment, which this process cannot look into.
    if not find_spec("deepspeed"):
        raise RunError("train.backend=deepspeed, but it is not installed. Run `uv sync --extra deepspeed`.")
