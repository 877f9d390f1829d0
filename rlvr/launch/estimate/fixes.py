"""Find overrides with which a run fits, by trying them on the same estimate."""

import json
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlvr.cluster.config import ComputeConfig
from rlvr.config.schema import Config, validate
from rlvr.errors import RunError
from rlvr.launch.estimate.disk import disk_need
from rlvr.launch.estimate.limits import Limits
from rlvr.launch.estimate.needs import COMFORTABLE, GIB, Need
from rlvr.launch.estimate.peaks import memory_needs
from rlvr.launch.estimate.presets import Keys, Machine, Presets
from rlvr.launch.estimate.workload import Workload
from rlvr.runs.changes import flatten

MOST_MEMORY_GROWTH = 2
"""A node is taken to have up to so many times the host memory that its preset asks for."""
TENSOR_PARALLEL_SIZES = (2, 4, 8)
MOST_CONTEXT_RANKS = 16
LORA = {"train.lora.rank": 16}
LENGTH_LIMITS = (32768, 16384, 8192, 4096, 2048, 1024)
"""The limits on a prompt that are tried."""
COSTLY_KEYS = (
    "train.cpu_offload",
    "judge.replicas",
    "models.teacher.replicas",
    "compute.memory_gb_per_gpu",
    "checkpoint.final_precision",
)
"""Slow, or more than a preset gives. They are offered to stay on the chosen preset, or as a last resort."""


@dataclass(frozen=True)
class Search:
    """A greedy search for overrides that make one run fit. It tries each key at most once."""

    workload: Workload
    measure: Callable[[Workload], list[Need]]
    """Lists the needs that must fit."""
    barred: Collection[str] = ()
    """Keys that it may not use."""

    def keys(self, start: Keys | None = None) -> Keys | None:
        """Return `start` and further keys with which every need has room to spare, or None if none do."""
        start = start or {}
        keys = dict(start)
        tried = set(self.barred)
        # One fix can call for another: offloading moves a need from the GPU to the host.
        while True:
            needs = self._needs(keys)
            if not needs:
                return None

            tight = [need for need in needs if not need.fits]
            if not tight:
                return self._without_needless(keys, start)

            untried = _first_untried(tight, tried)
            if not untried:
                return None
            need, key = untried
            tried.add(key)
            keys = self._relieved(need, key, keys)

    def _needs(self, keys: Keys) -> list[Need]:
        """Return the needs of the run with these keys, or no needs at all if a launch would refuse them."""
        try:
            workload = replace(self.workload, config=with_keys(self.workload.config, keys))
        except RunError:
            return []
        if workload.training and workload.layouts.objection(workload.config.train.parallel):
            return []
        return self.measure(workload)

    def _relieved(self, need: Need, key: str, keys: Keys) -> Keys:
        """Add the mildest value of `key` that makes `need` fit, or else the one that helps most."""
        best = keys
        lowest = need.utilization
        for value in self._values(key, need):
            needs = self._needs(keys | {key: value})
            if not needs:
                continue
            same = [each for each in needs if (each.resource, each.place) == (need.resource, need.place)]
            utilization = same[0].utilization if same else 0.0  # The value may do away with the need.
            if utilization < lowest:
                best = keys | {key: value}
                lowest = utilization
            if lowest <= COMFORTABLE:
                break
        return best

    def _without_needless(self, keys: Keys, kept: Keys) -> Keys:
        """Drop each key that a later one has made unnecessary. Those in `kept` stay."""
        added = [key for key in keys if key not in kept]
        for key in added:
            fewer = {name: value for name, value in keys.items() if name != key}
            needs = self._needs(fewer)
            if needs and all(need.fits for need in needs):
                keys = fewer
        return keys

    def _values(self, key: str, need: Need) -> list[Any]:
        """List the values to try for a key, the mildest first."""
        config = self.workload.config
        if key.endswith("tensor_parallel_size"):
            by_section = {"judge": self.workload.judge, "models": self.workload.teacher}
            model = by_section.get(key.partition(".")[0], self.workload.policy)
            if not model:
                return []
            # A server gives each GPU a whole number of heads.
            return [size for size in TENSOR_PARALLEL_SIZES if model.shape.heads % size == 0]
        if key.endswith("memory_gb_per_gpu"):
            return _more_memory(config, key, need)

        match key:
            case "train.gradient_checkpointing" | "train.cpu_offload":
                return [True]
            case "train.micro_batch_tokens":
                return [max(1, config.train.micro_batch_tokens // divisor) for divisor in (2, 4, 8, 16, 32)]
            case "train.parallel":
                # No layout shrinks the state. Trying them all on every small machine would take seconds.
                state = replace(need, parts=need.parts | {"activations": 0})
                is_hopeless = not state.fits and "train.cpu_offload" in self.barred
                return [] if is_hopeless else _other_layouts(self.workload)
            case "judge.gpu_share":
                shares = [percent / 100 for percent in range(10, 75, 5)]
                return sorted(shares, key=lambda share: abs(share - config.judge.gpu_share))
            case "judge.replicas" | "models.teacher.replicas":
                # Without SLURM, there may be no spare GPU for a replica.
                return [1] if config.compute.scheduler == "slurm" else []
            case "rollout.vllm.args.gpu_memory_utilization" | "rollout.sglang.args.mem_fraction_static":
                return [percent / 100 for percent in range(75, 5, -5)]
            case "tracking.store_rate":
                return [0.5, 0.2, 0.1, 0.05, 0.01]
            case "checkpoint.final_precision":
                return ["bf16"]
            case "checkpoint.keep_last":
                return [1]
            case "checkpoint.keep_best":
                return [0]
        raise KeyError(key)


def _first_untried(needs: list[Need], tried: set[str]) -> tuple[Need, str] | None:
    """Return the first need that has a fix left to try, and that fix's key."""
    for need in needs:
        for key in need.fixes:
            if key not in tried:
                return need, key
    return None


def _other_layouts(workload: Workload) -> list[Keys]:
    """List the layouts to try, the mildest first, each as the keys in which it differs from the run's."""
    given = workload.config.train.parallel.model_dump()
    gpus_per_node = workload.config.compute.ranks_per_node
    changes = []
    for layout in workload.layouts.working():
        # Tensor and expert ranks talk in every layer, which between nodes is too slow to suggest.
        if gpus_per_node % layout.expert_ranks or layout.context > MOST_CONTEXT_RANKS:
            continue
        changed = {kind: size for kind, size in layout.model_dump().items() if size != given[kind]}
        if changed:
            changes.append(changed)
    return changes


def _more_memory(config: Config, key: str, need: Need) -> list[int]:
    """Return the host memory for each GPU that would do, unless no node is likely to have it."""
    compute = config.compute
    section = key.partition(".")[0]
    if section != "compute":
        served = getattr(config, section)
        compute = served.replica.compute(compute, served.replica_server)

    enough = math.ceil(need.total / COMFORTABLE / GIB / compute.ranks_per_node)
    ordinary = max(compute.memory_gb_per_gpu, ComputeConfig().memory_gb_per_gpu)
    return [enough] if enough <= MOST_MEMORY_GROWTH * ordinary else []


def with_keys(config: Config, keys: Keys) -> Config:
    """Return a validated copy of a config, in which the dotted keys have the given values."""
    if not keys:
        return config

    values = config.model_dump(exclude_unset=True)
    for key, value in flatten(keys).items():
        *sections, name = key.split(".")
        section = values
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return validate(values)


def as_overrides(keys: Keys) -> str:
    """Write keys as they are typed on a command line."""
    overrides = []
    for key, value in flatten(keys).items():
        text = value if isinstance(value, str) else json.dumps(value)
        overrides.append(f"{key}={text}")
    return " ".join(overrides)


def memory_fixes(workload: Workload, limits: Limits, presets: Presets) -> list[str]:
    """Describe the ways to make the memory fit. Each is a set of overrides to add to the same command."""
    search = Search(workload, lambda each: memory_needs(each, limits))
    sentences = []

    here = search.keys()
    if here:
        sentences.append(f"It fits here with: {as_overrides(here)}")

    machines = presets.machines(workload.config)
    elsewhere = _smallest_preset(replace(search, barred=COSTLY_KEYS), machines)
    if not elsewhere and not here:
        elsewhere = _smallest_preset(search, machines)
    if elsewhere:
        preset = "other preset" if here else "preset"
        sentences.append(f"The smallest {preset} that fits: {as_overrides(elsewhere)}")

    if not here:
        for change, keys in _other_experiments(search):
            sentences.append(f"As another experiment, with {change}, it fits here: {as_overrides(keys)}")

    if not sentences:
        sentences.append(
            "Nothing that was tried fits. Use more or larger GPUs, more memory, a smaller model, "
            "or shorter prompts and replies."
        )
    return sentences


def disk_fix(workload: Workload, limits: Limits) -> str:
    """Describe how to make the disk suffice."""
    keys = Search(workload, lambda each: [disk_need(each, limits)]).keys()
    if keys:
        return f"The disk is enough with: {as_overrides(keys)}"
    return "Free some space, or put run.dir or compute.scratch on a larger disk."


def _smallest_preset(search: Search, machines: list[Machine]) -> Keys | None:
    """Return the overrides for the other machine with the least GPU memory that fits."""
    for machine in machines:
        moved = replace(search.workload, config=machine.config)
        keys = replace(search, workload=moved).keys()
        if keys is not None:
            return machine.keys | keys
    return None


def _other_experiments(search: Search) -> Iterator[tuple[str, Keys]]:
    """Yield the changes that would fit, but that also change the result, each with its overrides."""
    workload = search.workload
    config = workload.config
    if workload.training and not config.train.lora.rank:
        # Adapters cannot be split, so the tensor and expert ranks become data ranks.
        split = [kind for kind in ("tensor", "expert") if getattr(config.train.parallel, kind) > 1]
        keys = search.keys(LORA | {f"train.parallel.{kind}": 1 for kind in split})
        if keys:
            yield "LoRA", keys

    if config.supervised:
        key = "train.max_tokens"
        current = config.train.max_tokens
    else:
        key = "rollout.max_prompt_tokens"
        current = config.rollout.max_prompt_tokens

    for limit in LENGTH_LIMITS:
        if current and limit >= current:
            continue
        keys = search.keys({key: limit})
        if keys:
            yield "a lower limit on length", keys
            return
