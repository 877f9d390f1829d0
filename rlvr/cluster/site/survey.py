"""Read a cluster's partitions and nodes from `sinfo` and `scontrol`.

Their plain output is read, since JSON needs plugins that many sites lack, and changes with each release.
"""

import re
from collections import Counter
from dataclasses import dataclass

from rlvr.cluster import slurm
from rlvr.cluster.site.limits import parse_amount, parse_minutes

NODE_FORMAT = "%N|%R|%T|%c|%Z|%m|%G|%f"
"""Name, partition, state, CPUs, threads of a core, megabytes, generic resources and features."""
DEAD_STATES = ("down", "drain", "fail", "future", "inval", "unk")
NOTHING = ("", "(null)", "N/A")
"""How SLURM prints a setting that is not set."""


@dataclass(frozen=True)
class Node:
    """A machine that is in service, with what jobs may have of it."""

    name: str
    cpus: int
    threads_per_core: int
    megabytes: int
    gpus: dict[str | None, int]
    """The number of GPUs of each type. None stands for those that have no type."""
    features: frozenset[str]


@dataclass(frozen=True)
class Partition:
    """A queue, with its nodes that are in service."""

    name: str
    settings: dict[str, str]
    """As `scontrol show partition` prints them."""
    nodes: list[Node]

    @property
    def is_default(self) -> bool:
        """Whether jobs that name no partition go here."""
        return self.settings.get("Default") == "YES"

    @property
    def preempts(self) -> bool:
        """Whether more important jobs may end this partition's."""
        return self.settings.get("PreemptMode", "OFF") not in ("OFF", "GANG")

    @property
    def minutes(self) -> float:
        """The longest time limit."""
        return parse_minutes(self.settings.get("MaxTime", ""))

    def most(self, setting: str) -> float:
        """Return a limit such as `MaxMemPerNode`. To SLURM, 0 means none."""
        return parse_amount(self.settings.get(setting, "")) or float("inf")

    def listed(self, setting: str) -> set[str] | None:
        """Return the names in a setting such as `AllowAccounts`, or None if it names none in particular."""
        text = self.settings.get(setting, "")
        return None if text in (*NOTHING, "ALL") else set(text.lower().split(","))

    def why_closed(self) -> str | None:
        """Say why an ordinary job on one node would never start here."""
        state = self.settings.get("State", "UP")
        if state != "UP":
            return f"its state is {state}"
        if self.settings.get("RootOnly") == "YES":
            return "only root may use it"
        if self.settings.get("ReqResv") == "YES":
            return "it needs a reservation"
        if parse_amount(self.settings.get("MinNodes", "0")) > 1:
            return f"it takes only jobs of {self.settings['MinNodes']} nodes or more"
        if not self.nodes:
            return "none of its nodes is in service"
        return None


@dataclass(frozen=True)
class Cluster:
    """What SLURM's controller tells this user."""

    name: str
    version: tuple[int, ...]
    partitions: list[Partition]


def read_cluster(*, hidden: bool) -> Cluster:
    """Ask SLURM about its cluster. `hidden` includes the partitions that the site does not advertise."""
    config = {}
    for line in slurm.run(["scontrol", "show", "config"]).splitlines():
        key, _, value = line.partition("=")
        config[key.strip()] = value.strip()
    version = tuple(int(part) for part in re.findall(r"\d+", config.get("SLURM_VERSION", "")))

    scope = ["--all"] if hidden else []
    nodes = _read_nodes(scope)
    partitions = []
    for name, settings in _show("partition", "PartitionName", scope).items():
        if hidden or settings.get("Hidden") != "YES":  # Administrators are shown them unasked.
            partitions.append(Partition(name, settings, nodes.get(name, [])))
    return Cluster(config.get("ClusterName", ""), version, partitions)


def _show(entity: str, name_key: str, scope: list[str]) -> dict[str, dict[str, str]]:
    """Return the settings of each partition or node, by its name."""
    records = {}
    for line in slurm.run(["scontrol", "--oneliner", *scope, "show", entity]).splitlines():
        settings: dict[str, str] = {}
        for key, value in re.findall(r"(?:^| )(\w+)=(\S*)", line):
            settings.setdefault(key, value)  # Free text comes last, and may look like a setting.
        if name_key in settings:
            records[settings[name_key]] = settings
    return records


def _read_nodes(scope: list[str]) -> dict[str, list[Node]]:
    """Return the nodes that are in service, by partition."""
    details = _show("node", "NodeName", scope)  # sinfo does not tell what a node keeps for its system.
    listing = slurm.run(["sinfo", "--noheader", "--Node", "--local", *scope, f"--format={NODE_FORMAT}"])

    nodes: dict[str, list[Node]] = {}
    for line in listing.splitlines():
        columns = [column.strip() for column in line.split("|")]
        if len(columns) != len(NODE_FORMAT.split("|")):
            continue
        name, partition, state, cpus, threads, megabytes, gres, features = columns
        if state.startswith(DEAD_STATES) or state.endswith("*"):  # With a star, it does not respond.
            continue

        reserved = details.get(name, {})
        threads_per_core = _number(threads) or 1
        node = Node(
            name=name,
            cpus=_usable_cpus(_number(cpus), threads_per_core, reserved),
            threads_per_core=threads_per_core,
            megabytes=_number(megabytes) - _number(reserved.get("MemSpecLimit", "")),
            gpus=parse_gpus(gres),
            features=frozenset(features.split(",")) - set(NOTHING),
        )
        nodes.setdefault(partition, []).append(node)
    return nodes


def _number(text: str) -> int:
    """Return the number that a text starts with, or 0."""
    digits = re.match(r"\d+", text)
    return int(digits[0]) if digits else 0


def _usable_cpus(cpus: int, threads_per_core: int, settings: dict[str, str]) -> int:
    """Take the cores that a node keeps for its system from its CPUs. SLURM 22.05 and later do that for us."""
    if "CPUEfctv" in settings:
        return _number(settings["CPUEfctv"])
    return cpus - _number(settings.get("CoreSpecCount", "")) * threads_per_core


def parse_gpus(gres: str) -> dict[str | None, int]:
    """Count the GPUs of each type in a list such as `gpu:a100:4(S:0,1),shard:a100:16`.

    `shard` and `mps` are shares of those same GPUs, on which a rank cannot count, so they are left out.
    """
    counts: Counter[str | None] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", gres).split(","):  # The brackets hold the nearest sockets.
        name, *rest = [part for part in entry.split(":") if part != "no_consume"]
        if name != "gpu":
            continue
        count = int(rest.pop()) if rest and rest[-1].isdecimal() else 1
        if count:
            counts[":".join(rest) or None] += count
    return dict(counts)
