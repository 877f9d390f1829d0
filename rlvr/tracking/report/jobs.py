"""A run's jobs and phases over time, and the GPU-hours that they took."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import Any


def jobs_and_phases(lines: Iterable[dict[str, Any]], most: int) -> dict[str, Any]:
    """Sum up `timeline.jsonl`. Past `most` phases, the longest are drawn; the totals count them all."""
    lanes, totals = defaultdict[str, list[list[float]]](list), defaultdict[str, float](float)
    phases, ends, gpu_seconds = [], dict[float, float](), 0.0
    for line in lines:
        launch, end = line["launch"], line["start"] + line["seconds"]
        previous = ends.get(launch, float(launch))
        for name, gpus in ({"head job": line["gpus"]} | line["replicas"]).items():
            if lanes[name] and lanes[name][-1][1] == previous:
                lanes[name][-1][1] = end
            else:
                lanes[name].append([previous, end])
            gpu_seconds += gpus * (end - previous)
        if line["phase"] == "load" and launch in ends:  # The first sync is a part of it.
            phases.pop()
        phases.append((line["phase"], line["start"], line["seconds"]))
        ends[launch] = end
    for name, _, seconds in phases:
        totals[name] += seconds
    return {
        "lanes": list(lanes.items()),
        "phases": heapq.nlargest(most, phases, key=lambda phase: phase[2]),
        "all_phases": len(phases),
        "totals": totals,
        "hours": sum(end - launch for launch, end in ends.items()) / 3600,
        "gpu_hours": gpu_seconds / 3600,
    }
