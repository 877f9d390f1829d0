"""Choose presets for a cluster: for each kind and number of GPUs, the best job that SLURM would take."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.site.accounts import Access, Accounts
from rlvr.cluster.site.gpu_kinds import GpuKind, Supply, find_kinds
from rlvr.cluster.site.limits import MINUTES
from rlvr.cluster.site.survey import Node, Partition
from rlvr.errors import RunError

DEFAULTS = ComputeConfig()
DEBUG_MINUTES = 60
"""A queue with a shorter limit than this is for debugging."""
MOST_OFFERS = 6
"""How many offers are put to `sbatch --test-only` for one preset, to spare a busy controller."""


@dataclass(frozen=True)
class Offer:
    """Some nodes of a partition, and one way to get at them."""

    supply: Supply
    access: Access

    @property
    def minutes(self) -> float:
        """The longest time limit that a job may have."""
        return self.access.limits.most(MINUTES)


@dataclass(frozen=True)
class Preset:
    """A job that SLURM has said it would take."""

    name: str
    kind: GpuKind | None
    """None for a job without GPUs."""
    compute: ComputeConfig
    offer: Offer
    alternatives: list[Offer]
    """The best offer of each other partition that has room for such a job."""


@dataclass
class PresetChooser:
    """Chooses presets for one user, and notes what it had to leave out."""

    accounts: Accounts
    user: SlurmUserConfig
    """The account and the QOS to prefer. A preset that needs others names them itself."""
    only_own_account: bool = False
    left_out: dict[str, str] = field(default_factory=dict)
    """For each partition or preset that was left out, the reason."""

    def choose(self, partitions: Sequence[Partition]) -> list[Preset]:
        """Return the presets for some partitions."""
        usable = self._usable(partitions)
        presets = []
        for kind in find_kinds(usable):
            for count in _gpu_counts(kind):
                presets.append(self._preset(f"{kind.name}_{count}x", kind.supplies, kind, count))

        # A job without GPUs should not take the cores beside one.
        plain = [Supply(each, [node for node in each.nodes if not node.gpus]) for each in usable]
        plain = [supply for supply in plain if supply.nodes]
        if plain:
            presets.append(self._preset("cpu", plain, None, 0))
        return [preset for preset in presets if preset]

    def _usable(self, partitions: Sequence[Partition]) -> list[Partition]:
        """Return the partitions in which the user's jobs can run, the best first."""
        ranked = []
        for partition in partitions:
            offers = self._offers([Supply(partition, partition.nodes)])
            reason = partition.why_closed()
            if not reason and not offers:
                whose = f"the account {self.user.account}" if self.only_own_account else "your accounts"
                reason = f"it is not open to {whose}"
            if reason:
                self.left_out[f"the partition {partition.name}"] = reason
            else:
                ranked.append(offers[0])
        return [offer.supply.partition for offer in sorted(ranked, key=self._rank)]

    def _offers(self, supplies: Sequence[Supply]) -> list[Offer]:
        """List every way to some nodes, the best first."""
        offers = []
        for supply in supplies:
            for access in self.accounts.ways_into(supply.partition):
                if self._is_own_account(access) or not self.only_own_account:
                    offers.append(Offer(supply, access))
        return sorted(offers, key=self._rank)

    def _is_own_account(self, access: Access) -> bool:
        """Tell whether the user's settings already name this account."""
        return access.account in (None, self.user.account)

    def _is_own_qos(self, access: Access) -> bool:
        """Tell whether the user's settings already lead to this QOS."""
        if self.user.qos:
            return access.qos in (None, self.user.qos)
        return access.is_default_qos or access.qos is None

    def _rank(self, offer: Offer) -> tuple[float, ...]:
        """Order offers by their drawbacks, the gravest first."""
        return (
            not offer.access.is_sure,
            offer.minutes < DEBUG_MINUTES,
            not self._is_own_account(offer.access),
            offer.access.preemptible,
            not self._is_own_qos(offer.access),
            offer.minutes < DEFAULTS.time_limit_minutes,
            not offer.supply.partition.is_default,
            -len(offer.supply.nodes),
            -offer.minutes,
        )

    def _preset(
        self, name: str, supplies: Sequence[Supply], kind: GpuKind | None, gpus: int
    ) -> Preset | None:
        """Return the best job with so many GPUs that the limits allow and sbatch accepts, if there is one."""
        jobs = [(offer, self._job(offer, kind, gpus)) for offer in self._offers(supplies)]
        allowed = [(offer, job) for offer, job in jobs if job]

        # Each partition's best offer comes first, so that one with many accounts cannot use up the tries.
        best_by_partition: dict[str, tuple[Offer, ComputeConfig]] = {}
        for offer, job in allowed:
            best_by_partition.setdefault(offer.supply.partition.name, (offer, job))
        best = list(best_by_partition.values())
        tries = (best + [pair for pair in allowed if pair not in best])[:MOST_OFFERS]

        # Some sites choose the partition themselves, and refuse a job that names one.
        if tries and (kind is None or kind.gpu_type):
            offer, job = tries[0]
            tries.append((offer, job.model_copy(update={"partition": None})))

        refusal = None
        others = [offer for offer, _ in best]
        for offer, job in tries:
            others = [other for other in others if other.supply is not offer.supply]
            for variant in _ever_smaller(job):
                try:
                    options = sbatch_options(variant, self.user, "rlvr-init")
                    Submission(options, "python3", Path.cwd()).check()
                except RunError as error:
                    refusal = refusal or str(error).partition(". Check user.slurm")[0]
                    continue
                return Preset(name, kind, variant, offer, others)

        self.left_out[name] = refusal or "the limits of your accounts and their QOS allow no such job"
        return None

    def _job(self, offer: Offer, kind: GpuKind | None, gpus: int) -> ComputeConfig | None:
        """Size a job with an even share of a node for each GPU. Return None if the offer has no room."""
        nodes = [node for node in offer.supply.nodes if not kind or kind.count_on(node) >= gpus]
        if not nodes or not _allows_gpus(offer.access, kind, gpus):
            return None

        cpus, gigabytes = _share(offer, nodes, gpus)
        minutes = min(DEFAULTS.time_limit_minutes, offer.minutes)
        if cpus < 1 or minutes < 1 or offer.access.limits.most("mem") == 0:
            return None

        sbatch: dict[str, str | int | bool] = {}
        if offer.supply.constraint:
            sbatch["constraint"] = offer.supply.constraint
        if offer.access.account and not self._is_own_account(offer.access):
            sbatch["account"] = offer.access.account
        if offer.access.qos and not self._is_own_qos(offer.access):
            sbatch["qos"] = offer.access.qos

        job = ComputeConfig(
            scheduler="slurm",
            gpu_type=kind.gpu_type if kind else None,
            gpus_per_node=gpus,
            cpus_per_gpu=cpus,
            memory_gb_per_gpu=gigabytes or DEFAULTS.memory_gb_per_gpu,
            partition=offer.supply.partition.name,
            time_limit_minutes=int(minutes),
            sbatch=sbatch,
        )
        # A site that does not schedule memory lists 1 MB for each node, and refuses any request for it.
        return job if gigabytes else _without_memory(job)


def _gpu_counts(kind: GpuKind) -> list[int]:
    """Return the sizes of job to offer: powers of two, and all of the largest node."""
    if kind.gpu.is_slice:
        return [1]  # NCCL cannot join MIG slices.
    most = max(kind.count_on(node) for supply in kind.supplies for node in supply.nodes)
    powers = [2**exponent for exponent in range(most.bit_length())]
    return sorted({*powers, most})


def _allows_gpus(access: Access, kind: GpuKind | None, gpus: int) -> bool:
    """Tell whether the limits allow a job on one node with so many GPUs."""
    most = access.limits.most("gres/gpu")
    if kind and kind.gpu_type:
        most = min(most, access.limits.most(f"gres/gpu:{kind.gpu_type.lower()}"))
    return access.fewest_gpus <= gpus <= most and access.limits.most("node") >= 1


def _share(offer: Offer, nodes: list[Node], gpus: int) -> tuple[int, int]:
    """Return the CPUs and the gigabytes for each GPU: an even share of the usual node, within the limits."""
    shares = Counter(_even_share(node) for node in nodes)
    (cpus, megabytes, threads), _ = shares.most_common(1)[0]

    partition = offer.supply.partition
    limits = offer.access.limits
    parts = max(1, gpus)
    cpus = math.floor(min(cpus, partition.most("MaxCPUsPerNode") / parts, limits.most("cpu") / parts))
    if cpus > threads:
        cpus -= cpus % threads  # SLURM would round up to whole cores, and so past the share.

    megabytes = min(megabytes, partition.most("MaxMemPerNode") / parts, limits.most("mem") / parts)
    if cpus:
        megabytes = min(megabytes, partition.most("MaxMemPerCPU") * cpus)
    return cpus, int(megabytes // 1024)


def _even_share(node: Node) -> tuple[int, float, int]:
    """Return the CPUs and megabytes that each of a node's GPUs may claim, and the threads of a core."""
    gpus = sum(node.gpus.values())
    if gpus:
        return max(1, node.cpus // gpus), node.megabytes / gpus, node.threads_per_core
    cpus = min(node.cpus, DEFAULTS.cpus_per_gpu)
    return cpus, node.megabytes * cpus / max(1, node.cpus), node.threads_per_core


def _ever_smaller(job: ComputeConfig) -> Iterator[ComputeConfig]:
    """Yield a job, and then more modest ones. A site's own submit filter has rules that no command shows."""
    yield job
    modest = job.model_copy(
        update={
            "cpus_per_gpu": min(job.cpus_per_gpu, DEFAULTS.cpus_per_gpu),
            "memory_gb_per_gpu": min(job.memory_gb_per_gpu, DEFAULTS.memory_gb_per_gpu),
        }
    )
    if modest != job:
        yield modest
    if "mem" not in job.sbatch:
        yield _without_memory(
            modest
        )  # Some sites give memory by the GPU, and refuse a job that asks for any.


def _without_memory(job: ComputeConfig) -> ComputeConfig:
    """Return the same job without `--mem`."""
    return job.model_copy(update={"sbatch": job.sbatch | {"mem": False}})
