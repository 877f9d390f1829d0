"""The numbers of GPUs that a run with `compute.min_gpus` can train on, and the one that its job has got."""

import os

from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.resizing import smaller_sizes
from rlvr.config.schema import Config
from rlvr.errors import RunError


def usable_sizes(config: Config) -> list[ComputeConfig]:
    """List the sizes below the run's own that its layout and its colocated servers divide, largest first."""
    compute = config.compute
    if compute.scheduler != "slurm":
        return []

    gpus_per_server = []
    if config.rollout.colocate:
        gpus_per_server.append(config.rollout.server.tensor_parallel)
    if not config.judge.replicas:
        gpus_per_server.append(config.judge.server.tensor_parallel)

    in_range = smaller_sizes(compute)
    usable = []
    for size in in_range:
        servers_fit = all(size.gpus_per_node % gpus == 0 for gpus in gpus_per_server)
        if servers_fit and config.train.parallel.allows(size.ranks):
            usable.append(size)
    if not usable and compute.min_gpus and compute.min_gpus < compute.ranks:
        raise RunError(
            f"compute.min_gpus={compute.min_gpus} leaves no size below {compute.ranks} GPUs. A size is whole "
            "nodes or a part of one, and train.parallel and tensor_parallel_size must divide it. "
            "Lower min_gpus, or remove it."
        )
    return usable


def at_size(config: Config, size: ComputeConfig) -> Config:
    """Return a run's config for one of its sizes."""
    return config.model_copy(update={"compute": size})


def as_allocated(config: Config) -> Config:
    """Return a run's config for the largest of its sizes that the current job has the GPUs for."""
    if not config.compute.min_gpus:
        return config

    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    gpus_per_node = int(os.environ["SLURM_GPUS_ON_NODE"])
    for size in [config.compute, *usable_sizes(config)]:
        if size.nodes == nodes and size.gpus_per_node <= gpus_per_node:
            return at_size(config, size)
    raise RunError(
        f"The job has {nodes} node(s) of {gpus_per_node} GPU(s), which this run cannot use. "
        "Launch it again, and leave its size to compute.min_gpus."
    )
