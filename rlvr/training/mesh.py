"""The device mesh: which ranks work together under `train.parallel`.

The ranks lie in a grid of [data, context, tensor]. Neighbours share a tensor group, since they talk the most
and are the likeliest to share a node. With 8 ranks, `context=2`, `tensor=2` and `expert=4`:

    rank          0  1  2  3  4  5  6  7
    data rank     0  0  0  0  1  1  1  1    which micro-batch it computes
    context rank  0  0  1  1  0  0  1  1    which of that micro-batch's tokens
    tensor rank   0  1  0  1  0  1  0  1    which part of each matrix
    expert rank   0  1  2  3  0  1  2  3    which experts

Ranks that compute with the same part of a weight share its storage through FSDP2. So under every layout, a
rank stores an equal share of the model.
"""

from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rlvr.training.config import ParallelConfig


class Mesh:
    """The views of all ranks that a layout needs. The others are None. `mesh_of` makes one."""

    def __init__(self, device_type: str, context: int, tensor: int, expert: int) -> None:
        size = dist.get_world_size()
        self.everyone = init_device_mesh(device_type, (size,))
        self.groups: list[Any] = [self.everyone.get_group()]
        """This rank's process groups, in all the views."""

        def view(**sizes: int) -> DeviceMesh:
            made = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            self.groups += made.get_all_groups()
            return made

        self.context_group: Any = None
        if context > 1:
            grid = view(data=size // (context * tensor), context=context, tensor=tensor)
            self.context_group = grid.get_group("context")

        self.matrices: DeviceMesh | None = None
        """[fsdp, tensor]: how the layers' matrices lie. `fsdp` spans the data and the context ranks."""
        self.experts: DeviceMesh | None = None
        """[fsdp, expert]: how a mixture's experts lie."""
        if tensor > 1 or expert > 1:
            self.matrices = view(fsdp=size // tensor, tensor=tensor)
            self.experts = view(fsdp=size // expert, expert=expert)


def mesh_of(device_type: str, parallel: ParallelConfig) -> Mesh:
    """Return the mesh of a layout. The first call is a collective.

    All of a process's models share it, since each process group takes GPU memory.
    """
    return _cached_mesh(
        dist.group.WORLD, device_type, parallel.context, parallel.tensor, parallel.expert_ranks
    )


@cache
def _cached_mesh(_world: Any, device_type: str, context: int, tensor: int, expert: int) -> Mesh:
    """Make a mesh, once for as long as the default process group lasts."""
    return Mesh(device_type, context, tensor, expert)
