"""Have a head job that waits too long ask for fewer GPUs. It keeps its id, and so its place in the queue.

SLURM takes no range of GPUs, but the owner of a queued job may change what it asks for. Nothing of a run is
running while its head waits, so a one-CPU job does that: the shrinker. It sits in the queue with a start time
that a running head keeps putting off, and so starts only once the head has been away for a while.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.batch import gres_of
from rlvr.cluster.child_records import SHRINKER, ChildRecords
from rlvr.cluster.config import ComputeConfig
from rlvr.errors import RunError

LONGEST_TRY_SECONDS = 60
"""How long each size is tried. By default, SLURM looks for gaps to fill every 30 s."""
NOT_FOR_LACK_OF_GPUS = ("BeginTime", "Dependency", "None")
"""The reasons for waiting that a smaller job would have too, and that of a job not yet looked at."""


def smaller_sizes(compute: ComputeConfig) -> list[ComputeConfig]:
    """List the sizes down to `min_gpus`, largest first: fewer whole nodes, and then a part of one."""
    changes = [{"nodes": nodes} for nodes in range(compute.nodes - 1, 0, -1)]
    changes += [{"nodes": 1, "gpus_per_node": gpus} for gpus in range(compute.gpus_per_node - 1, 0, -1)]
    sizes = [compute.model_copy(update=change) for change in changes]
    return [size for size in sizes if size.ranks >= (compute.min_gpus or compute.ranks)]


def resize_command(job: str, size: ComputeConfig) -> list[str]:
    """Return the command that has a queued job ask for a size, with the CPUs and memory that go with it."""
    cpus = size.cpus_per_gpu * size.gpus_per_node
    command = [
        "scontrol",
        "update",
        f"JobId={job}",
        f"NumNodes={size.nodes}-{size.nodes}",
        f"NumTasks={size.nodes}",
        f"TresPerNode=gres:{gres_of(size)}",
        f"CPUsPerTask={cpus}",
        f"MinCPUsNode={cpus}",
        f"NumCPUs={cpus * size.nodes}",
    ]
    if "mem" not in size.sbatch:  # With `mem: false`, the site sets it.
        command.append(f"MinMemoryNode={size.memory_gb_per_gpu * size.gpus_per_node * 1024}")
    return command


def postpone_shrinking(folder: Path, seconds: float) -> None:
    """Have the shrinker of the launch in a folder start no sooner than in `seconds`."""
    for job, record in ChildRecords(folder).in_queue().items():
        if record.slot == SHRINKER:
            slurm.postpone(job, seconds)


@dataclass(frozen=True)
class Shrinker:
    """What the shrinker's job runs."""

    head: slurm.SlurmJob
    sizes: Sequence[ComputeConfig]
    """The sizes below the head's own that the run can use, largest first."""
    wait_seconds: float

    def __call__(self) -> None:
        """Try each smaller size in turn until the head starts, and then go back to waiting in the queue."""
        for size in self.sizes:
            if not self._head_lacks_gpus():
                break
            if size.ranks * size.cpus_per_gpu < slurm.patiently(self._cpus_asked_for):
                print(f"Job {self.head.id} is still waiting, so it now asks for {size.ranks} GPU(s).")
                self._resize(size)
                time.sleep(min(LONGEST_TRY_SECONDS, self.wait_seconds))

        if slurm.patiently(self.head.queue_entry):
            slurm.requeue_this_job(self.wait_seconds)

    def _head_lacks_gpus(self) -> bool:
        """Tell whether the head job waits for a reason that asking for less may remove."""
        entry = slurm.patiently(self.head.queue_entry)
        if not entry or entry.state != "PENDING" or entry.is_held:
            return False
        return not entry.where.startswith(NOT_FOR_LACK_OF_GPUS)

    def _cpus_asked_for(self) -> int:
        """Return the head job's CPUs, which tell its size. After a requeue, its count of nodes is stale."""
        return int(slurm.run(["squeue", "--noheader", f"--jobs={self.head.id}", "--format=%C"]))

    def _resize(self, size: ComputeConfig) -> None:
        """Change the head job's size. SLURM refuses if it has just started, or if the site forbids it."""
        try:
            slurm.run(resize_command(self.head.id, size))
        except RunError as error:
            print(error)
