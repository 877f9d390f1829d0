"""All of a run's needs, each at its peak over the stages."""

from dataclasses import replace

from rlvr.launch.estimate.disk import disk_need
from rlvr.launch.estimate.gpu import gpu_needs
from rlvr.launch.estimate.host import host_needs
from rlvr.launch.estimate.limits import Limits
from rlvr.launch.estimate.needs import Need
from rlvr.launch.estimate.workload import Workload


def memory_needs(workload: Workload, limits: Limits) -> list[Need]:
    """List the needs for GPU memory and host memory. A run on CPUs is shown as it would be on GPUs."""
    limits = limits.on(workload.config.compute)
    by_place: dict[tuple[str, str], list[Need]] = {}
    for number, (stage, _) in enumerate(workload.stages(), 1):
        for need in gpu_needs(stage, limits) + host_needs(stage, limits):
            of_place = by_place.setdefault((need.resource, need.place), [])
            of_place.append(replace(need, stage=number))
    return [_peak(needs) for needs in by_place.values()]


def all_needs(workload: Workload, limits: Limits) -> list[Need]:
    """List the needs for memory, and then the one for the disk."""
    return [*memory_needs(workload, limits), disk_need(workload, limits)]


def _peak(needs: list[Need]) -> Need:
    """Merge one need's stages. The stage with the largest total need not have the largest sure part."""
    largest = max(needs, key=lambda need: need.total)
    least = max(need.least for need in needs)
    all_alike = all(need.total == largest.total for need in needs)
    return replace(largest, doubtful=largest.total - least, stage=None if all_alike else largest.stage)
