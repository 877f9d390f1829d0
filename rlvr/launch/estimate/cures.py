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

MOST_MEMORY_GROWTH = 2
"""A node is taken to have up to so many times the host memory that its preset asks for."""
WIDTHS = (2, 4, 8)
LORA = {"train.lora.rank": 16}
SHORTER = (32768, 16384, 8192, 4096, 2048, 1024)
"""The limits on a prompt that are tried."""
COSTLY = ("train.cpu_offload", "judge.replicas", "compute.memory_gb_per_gpu", "checkpoint.final_precision")
"""Slow, or more than a preset gives. They are offered to stay on the chosen preset, or as a last resort."""


@dataclass(frozen=True)
class Search:
    """Tries keys on one run, for the needs that `measure` lists."""

    load: Workload
    measure: Callable[[Workload], list[Need]]
    barred: Collection[str] = ()

    def keys(self, start: Keys | None = None) -> Keys | None:
        """Return keys, added to `start`, with which every need fits with room to spare. None is no way."""
        keys = dict(start or {})
        tried = set(self.barred)
        # One cure can call for another: offloading moves a need from the GPU to the host.
        while needs := self._needs(keys):
            pressing = [need for need in needs if not need.fits]
            if not pressing:
                return self._without_needless(keys, start or {})
            untried = [(need, key) for need in pressing for key in need.cures if key not in tried]
            if not untried:
                return None
            need, key = untried[0]
            tried.add(key)
            keys = self._relieved(need, key, keys)
        return None

    def _needs(self, keys: Keys) -> list[Need]:
        """Estimate with other keys. Those that the config refuses give no needs."""
        try:
            return self.measure(replace(self.load, config=with_keys(self.load.config, keys)))
        except RunError:
            return []

    def _relieved(self, need: Need, key: str, keys: Keys) -> Keys:
        """Add the mildest value of `key` that makes `need` fit, or else the one that helps most."""
        best = keys
        lowest = need.pressure
        for value in self._values(key, need):
            needs = self._needs(keys | {key: value})
            if not needs:
                continue
            same = [each for each in needs if (each.resource, each.place) == (need.resource, need.place)]
            pressure = same[0].pressure if same else 0.0
            if pressure < lowest:
                best = keys | {key: value}
                lowest = pressure
            if lowest <= COMFORTABLE:
                break
        return best

    def _without_needless(self, keys: Keys, kept: Keys) -> Keys:
        """Drop each key that a later one has made unnecessary."""
        for key in [key for key in keys if key not in kept]:
            fewer = {name: value for name, value in keys.items() if name != key}
            needs = self._needs(fewer)
            if needs and all(need.fits for need in needs):
                keys = fewer
        return keys

    def _values(self, key: str, need: Need) -> list[Any]:
        """List the values to try for a key, the mildest first."""
        config = self.load.config
        if key.endswith("tensor_parallel_size"):
            model = self.load.judge if key.startswith("judge") else self.load.policy
            # vLLM deals whole heads out.
            return [width for width in WIDTHS if model and model.shape.heads % width == 0]
        if key.endswith("memory_gb_per_gpu"):
            return _more_memory(config, key, need)
        return {
            "train.gradient_checkpointing": [True],
            "train.micro_batch_tokens": [config.train.micro_batch_tokens >> n or 1 for n in range(1, 6)],
            "train.cpu_offload": [True],
            "judge.gpu_share": sorted(
                (share / 100 for share in range(10, 75, 5)), key=lambda s: abs(s - config.judge.gpu_share)
            ),
            "judge.replicas": [1] if config.compute.scheduler == "slurm" else [],  # Here no GPU may be spare.
            "rollout.vllm.args.gpu_memory_utilization": [share / 100 for share in range(75, 5, -5)],
            "tracking.store_rate": [0.5, 0.2, 0.1, 0.05, 0.01],
            "checkpoint.final_precision": ["bf16"],
            "checkpoint.keep_last": [1],
            "checkpoint.keep_best": [0],
        }[key]


def _more_memory(config: Config, key: str, need: Need) -> list[int]:
    """Return the host memory for each GPU that would do, unless no node is likely to have it."""
    compute = config.compute
    section = key.partition(".")[0]
    if section != "compute":
        served = getattr(config, section)
        compute = served.replica.compute(compute, served.replica_vllm)
    enough = math.ceil(need.total / COMFORTABLE / GIB / compute.ranks_per_node)
    ordinary = max(compute.memory_gb_per_gpu, ComputeConfig().memory_gb_per_gpu)
    return [enough] if enough <= MOST_MEMORY_GROWTH * ordinary else []


def with_keys(config: Config, keys: Keys) -> Config:
    """Return a config with other values."""
    if not keys:
        return config
    values = config.model_dump(exclude_unset=True)
    for key, value in keys.items():
        *sections, name = key.split(".")
        section = values
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return validate(values)


def as_overrides(keys: Keys) -> str:
    """Write keys as they are typed on a command line."""
    typed = {key: value if isinstance(value, str) else json.dumps(value) for key, value in keys.items()}
    return " ".join(f"{key}={value}" for key, value in typed.items())


def memory_cures(load: Workload, limits: Limits, presets: Presets) -> list[str]:
    """Describe the ways to make the memory fit. Each is a set of overrides to add to the same command."""
    search = Search(load, lambda each: memory_needs(each, limits))
    sentences = []
    keys = search.keys()
    if keys:
        sentences.append(f"It fits here with: {as_overrides(keys)}")
    machines = presets.machines(load.config)
    preset = _smallest_preset(replace(search, barred=COSTLY), machines)
    if not preset and not keys:
        preset = _smallest_preset(search, machines)
    if preset:
        sentences.append(f"The smallest {'other ' if keys else ''}preset that fits: {as_overrides(preset)}")
    if not keys:
        for change, other in _other_experiments(search):
            sentences.append(f"As another experiment, with {change}, it fits here: {as_overrides(other)}")
    return sentences or [
        "Nothing that was tried fits. Use more or larger GPUs, more memory, a smaller model, "
        "or shorter prompts and replies."
    ]


def disk_cure(load: Workload, limits: Limits) -> str:
    """Describe how to make the disk suffice."""
    keys = Search(load, lambda each: [disk_need(each, limits)]).keys()
    if keys:
        return f"The disk is enough with: {as_overrides(keys)}"
    return "Free some space, or put run.dir or compute.scratch on a larger disk."


def _smallest_preset(search: Search, machines: list[Machine]) -> Keys | None:
    """Return the overrides for the other machine with the least GPU memory that fits."""
    for machine in machines:
        keys = replace(search, load=replace(search.load, config=machine.config)).keys()
        if keys is not None:
            return machine.keys | keys
    return None


def _other_experiments(search: Search) -> Iterator[tuple[str, Keys]]:
    """Yield the changes that would fit, but that also change the result, each with its overrides."""
    load = search.load
    config = load.config
    if load.training and not config.train.lora.rank:
        keys = search.keys(LORA)
        if keys:
            yield "LoRA", keys
    key = "train.max_tokens" if config.supervised else "rollout.max_prompt_tokens"
    now = config.train.max_tokens if config.supervised else config.rollout.max_prompt_tokens
    for limit in SHORTER:
        keys = search.keys({key: limit}) if limit < (now or math.inf) else None
        if keys:
            yield "a lower limit on length", keys
            return
