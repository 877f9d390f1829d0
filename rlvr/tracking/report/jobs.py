"""A run's jobs and phases over time, and the GPU-hours that they took."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

SECONDS_PER_HOUR = 3600


class _Phase(NamedTuple):
    """A phase as `report.js` takes it."""

    name: str
    start: float
    seconds: float


def jobs_and_phases(lines: Iterable[dict[str, Any]], max_phases: int) -> dict[str, Any]:
    """Sum up the lines of `timeline.jsonl`.

    Returns:
        A dict with these keys:
            lanes: For the head job and each replica, the `[start, end]` of each stretch in which it was up.
            phases: The longest `max_phases` phases, which are drawn.
            all_phases: How many phases there are.
            totals: The seconds of each kind of phase, drawn or not.
            hours, gpu_hours: The time of all launches, without the waits in the queue between them.
    """
    lanes: defaultdict[str, list[list[float]]] = defaultdict(list)
    phases: list[_Phase] = []
    launch_ends: dict[float, float] = {}  # By the time at which the launch began.
    gpu_seconds = 0.0

    for line in lines:
        launch = line["launch"]
        # A job holds its GPUs between phases too, so a line accounts for all the time since the last one.
        since = launch_ends.get(launch, float(launch))
        end = line["start"] + line["seconds"]
        gpus_by_job = {"head job": line["gpus"]} | line["replicas"]
        for job, gpus in gpus_by_job.items():
            _extend_lane(lanes[job], since, end)
            gpu_seconds += gpus * (end - since)

        if line["phase"] == "load" and launch in launch_ends:
            phases.pop()  # The first weight sync is a part of loading, and would be counted twice.
        phases.append(_Phase(line["phase"], line["start"], line["seconds"]))
        launch_ends[launch] = end

    totals: defaultdict[str, float] = defaultdict(float)
    for phase in phases:
        totals[phase.name] += phase.seconds
    return {
        "lanes": list(lanes.items()),
        "phases": heapq.nlargest(max_phases, phases, key=lambda phase: phase.seconds),
        "all_phases": len(phases),
        "totals": totals,
        "hours": sum(end - launch for launch, end in launch_ends.items()) / SECONDS_PER_HOUR,
        "gpu_hours": gpu_seconds / SECONDS_PER_HOUR,
    }


def _extend_lane(lane: list[list[float]], start: float, end: float) -> None:
    """Add a stretch of time to a job's lane, joined to the last one if it follows without a gap."""
    if lane and lane[-1][1] == start:
        lane[-1][1] = end
    else:
        lane.append([start, end])
