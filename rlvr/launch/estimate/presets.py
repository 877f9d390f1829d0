"""The other machines that a launch could go to: its cluster's presets, on one node and on more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlvr.config.schema import Config, validate
from rlvr.config.template import Template
from rlvr.errors import RunError

MOST_NODES = 16
SIZE_KEYS = ("compute.nodes", "compute.gpus_per_node")

Keys = dict[str, Any]
"""Dotted config keys with their values."""


@dataclass(frozen=True)
class Machine:
    """The launch's config on other machines, and the overrides that lead to it from the same command."""

    keys: Keys
    config: Config


@dataclass(frozen=True)
class Presets:
    """Composes the launch's own command again with each preset, so that a suggestion is what Hydra does."""

    template: Template
    overrides: Sequence[str] | None
    """The command line. Without it, no other machine is tried."""

    def machines(self, config: Config) -> list[Machine]:
        """List the other machines whose GPUs have a known size, the smallest first."""
        if self.overrides is None or config.compute.scheduler != "slurm":
            return []

        presets = [each for each in self._of_cluster(config, self.overrides) if each.config.compute.gpu_gb]
        machines = list(presets)
        for preset in presets:
            if _is_whole_node(preset, presets):
                machines += _on_more_nodes(preset)

        others = [machine for machine in machines if machine.config.compute != config.compute]
        return sorted(others, key=_size)

    def _of_cluster(self, config: Config, overrides: Sequence[str]) -> Iterator[Machine]:
        """Yield the launch's own machine, and each preset in the same folder as the one that it chose."""
        default = [f"compute={config.user.compute}"] if config.user.compute else []
        chosen = self.template.chosen("compute", [*default, *overrides]) or ""
        yield Machine({"compute": chosen} if chosen else {}, config)

        # A size that the command has set would otherwise be laid over every preset.
        overridden = {_key_of(override) for override in overrides}
        overridden_sizes = [key for key in SIZE_KEYS if key in overridden]
        kept = [override for override in overrides if _key_of(override) not in ("compute", *SIZE_KEYS)]

        cluster = chosen.rpartition("/")[0]
        for name in self.template.choices("compute"):
            if name.rpartition("/")[0] != cluster:
                continue
            try:
                moved = validate(self.template.compose([*kept, f"compute={name}"]))
            except RunError:
                continue  # The preset is broken, or does not suit the rest of the command.

            if moved.compute.scheduler == "slurm" and moved.compute != config.compute:
                # The suggestion is added to the same command, so it must set those sizes back.
                sizes = {
                    key: getattr(moved.compute, key.removeprefix("compute.")) for key in overridden_sizes
                }
                yield Machine({"compute": name} | sizes, moved)


def _key_of(override: str) -> str:
    """Return the key that an override sets."""
    return override.lstrip("+").partition("=")[0]


def _is_whole_node(preset: Machine, presets: list[Machine]) -> bool:
    """Tell whether no preset has more GPUs of this one's type on a node."""
    compute = preset.config.compute
    same_type = [
        other.config.compute for other in presets if other.config.compute.gpu_type == compute.gpu_type
    ]
    return compute.gpus_per_node == max(other.gpus_per_node for other in same_type)


def _on_more_nodes(machine: Machine) -> Iterator[Machine]:
    """Yield the same machine on each larger number of nodes."""
    compute = machine.config.compute
    for nodes in range(compute.nodes + 1, MOST_NODES + 1):
        larger = compute.model_copy(update={"nodes": nodes})
        config = machine.config.model_copy(update={"compute": larger})
        yield Machine(machine.keys | {"compute.nodes": nodes}, config)


def _size(machine: Machine) -> tuple[int, float]:
    """Order machines by their GPU memory. Fewer nodes come first, since ranks on several need the network."""
    compute = machine.config.compute
    return compute.nodes, compute.ranks * (compute.gpu_gb or 0)
