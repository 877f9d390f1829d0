"""Sort a cluster's GPUs into kinds, and work out how a job asks each partition for just that kind."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rlvr.cluster.site.gpu_models import Gpu, names_a_gpu, recognise, slug
from rlvr.cluster.site.survey import Node, Partition


@dataclass(frozen=True)
class Supply:
    """The nodes of one partition on which a request for a kind of GPU can land."""

    partition: Partition
    nodes: list[Node]
    constraint: str | None = None
    """The features that keep the job off the partition's other GPUs, if the type does not."""


@dataclass
class GpuKind:
    """GPUs that are alike, as far as SLURM tells. Each kind gets presets of its own."""

    name: str
    gpu_type: str | None
    """As in `--gres=gpu:TYPE:COUNT`."""
    gpu: Gpu
    supplies: list[Supply] = field(default_factory=list)

    def count_on(self, node: Node) -> int:
        """Return how many GPUs of this kind a job can have on a node. Without a type, any will do."""
        return node.gpus[self.gpu_type] if self.gpu_type else sum(node.gpus.values())

    @property
    def total(self) -> int:
        """The number of these GPUs in the cluster."""
        nodes = {node.name: node for supply in self.supplies for node in supply.nodes}
        return sum(self.count_on(node) for node in nodes.values())


def find_kinds(partitions: Sequence[Partition]) -> list[GpuKind]:
    """List the kinds of GPU in some partitions. A kind that has no name gets that of the first to have it."""
    kinds: list[GpuKind] = []
    for partition in partitions:
        gpu_types = dict.fromkeys(gpu_type for node in partition.nodes for gpu_type in node.gpus)
        for gpu_type in gpu_types:
            for gpu, supply in _supplies(partition, gpu_type).items():
                kind = next((kind for kind in kinds if _belongs(kind, gpu_type, gpu, supply)), None)
                if kind is None:
                    name = _free_name(gpu_type, gpu, partition, {kind.name for kind in kinds})
                    kind = GpuKind(name, gpu_type, gpu)
                    kinds.append(kind)
                kind.supplies.append(supply)
    return kinds


def _supplies(partition: Partition, gpu_type: str | None) -> dict[Gpu, Supply]:
    """Split a partition's GPUs of one type by what their nodes' features tell of them."""
    # These are the GPUs that a request for this type can get. One without a type gets any.
    reachable: list[tuple[Node, str | None, Gpu]] = []
    for node in partition.nodes:
        features = node.features if len(node.gpus) == 1 else frozenset()  # Otherwise, whose are they?
        for own_type in node.gpus:
            if gpu_type in (None, own_type):
                reachable.append((node, own_type, recognise(own_type, features)))
    everywhere = list({node.name: node for node, _, _ in reachable}.values())

    supplies = {}
    for gpu in dict.fromkeys(gpu for _, own_type, gpu in reachable if own_type == gpu_type):
        others = [node for node, _, found in reachable if found != gpu]
        other_names = {node.name for node in others}
        alike = [node for node in everywhere if node.name not in other_names]

        constraint = _separating_features(alike, others)
        if constraint or not others:
            supplies[gpu] = Supply(partition, alike, constraint)
        else:  # A job may get any of them, so only what they have in common is known.
            common = _in_common([found for _, _, found in reachable])
            supplies[common] = Supply(partition, everywhere)
    return supplies


def _separating_features(wanted: list[Node], others: list[Node]) -> str | None:
    """Return a `--constraint` about GPUs that all of some nodes meet and none of the others, if any."""
    if not wanted or not others:
        return None
    shared = frozenset.intersection(*(node.features for node in wanted))
    candidates = sorted(feature for feature in shared if names_a_gpu(feature))

    choices = [[feature] for feature in candidates] + [candidates]
    for features in choices:
        if not any(node.features.issuperset(features) for node in others):
            return "&".join(features)
    return None


def _in_common(gpus: list[Gpu]) -> Gpu:
    """Return what holds for whichever of some GPUs a job gets."""
    models = {gpu.model for gpu in gpus}
    sizes = {gpu.gb for gpu in gpus}
    return Gpu(
        model=models.pop() if len(models) == 1 else None,
        gb=sizes.pop() if len(sizes) == 1 else None,
        is_slice=all(gpu.is_slice for gpu in gpus),
    )


def _belongs(kind: GpuKind, gpu_type: str | None, gpu: Gpu, supply: Supply) -> bool:
    """Tell whether a partition's GPUs are of a kind that another partition has already shown."""
    if (kind.gpu_type, kind.gpu) != (gpu_type, gpu):
        return False
    if gpu_type or gpu.model:
        return True
    # GPUs without any name are known to be alike only if they are on the very same nodes.
    return {node.name for node in supply.nodes} <= {node.name for node in kind.supplies[0].nodes}


def _free_name(gpu_type: str | None, gpu: Gpu, partition: Partition, taken: set[str]) -> str:
    """Name a kind after its model, or else its type, or else its partition."""
    names = []
    if gpu.model and not gpu.is_slice:
        needs_size = gpu.gb and gpu.sold_with != (gpu.gb,)
        names.append(f"{gpu.model}_{gpu.gb}gb" if needs_size else gpu.model)
    names.append(slug(gpu_type or partition.name) or "gpu")
    names += [f"{names[0]}_{number}" for number in range(2, len(taken) + 2)]
    return next(name for name in names if name not in taken)
