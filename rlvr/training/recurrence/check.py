"""Check at start-up that the delta rule's kernel hands its state on, in both passes.

The model's own probe cannot show that: it has no backward pass, and a layer's state may fade within a few
tokens. So the kernel is tried on random operands with a lasting state, against one call for each path.
"""

import logging
import random
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rlvr.errors import first_line
from rlvr.models.hardware import Hardware, is_out_of_memory
from rlvr.models.recurrence_hook import DeltaKernel
from rlvr.training.packing import Tree
from rlvr.training.recurrence.delta_rule import CHUNK, TreeDeltaRule

log = logging.getLogger(__name__)

TOLERANCE = 0.05
"""The relative error that the check allows. It may run in bf16."""
MAX_LOG_DECAY = 0.01
"""With this, most of a state outlasts a chunk."""


@dataclass(frozen=True)
class DeltaLayer:
    """The kernel and the sizes of one layer's delta rule."""

    kernel: DeltaKernel = field(compare=False)
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int


def check_kernels(layers: set[DeltaLayer], device: torch.device) -> bool:
    """Check the layers' kernel, and tell whether it takes sequences end to end, with `cu_seqlens`.

    Raises:
        Exception: The kernel is not right on padded batches either, so the model cannot use the tree.
    """
    hardware = Hardware.choose(device.type, "auto" if device.type == "cuda" else "fp32")
    try:
        for layer in layers:
            _compare_with_paths(layer, hardware, varlen=True)
        return True
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if device.type == "cuda":
            log.warning(
                f"The recurrent layers run in padded batches, which is slower ({first_line(error)}). "
                "Install flash-linear-attention."
            )

    for layer in layers:
        _compare_with_paths(layer, hardware, varlen=False)
    return False


@torch.enable_grad()
def _compare_with_paths(layer: DeltaLayer, hardware: Hardware, *, varlen: bool) -> None:
    """Raise an error unless a tree's outputs and gradients are close to those of each path alone."""
    # A second root, and a trunk that forks twice. No run ends on the border of a chunk.
    tokens = random.Random(0).sample(range(1000), 3 * CHUNK)
    first_fork, second_fork = CHUNK + 5, 2 * CHUNK + 20
    tree = Tree.of([tokens, [*tokens[:first_fork], 1000, 1], [*tokens[:second_fork], 1001], [1002, 1, 2]])
    operands = _random_operands(layer, len(tree.tokens), hardware)
    tree_output = TreeDeltaRule(tree, hardware.device, varlen=varlen)(layer.kernel, *operands)

    outputs = []
    expected_outputs = []
    for path in tree.paths:
        query, key, value, log_decay, beta = (operand[None, path] for operand in operands)
        expected_output, _ = layer.kernel(query, key, value, g=log_decay, beta=beta)
        # Only what follows the first fork is compared, so most of the trunk's gradient comes through states.
        compared = slice(first_fork if len(path) > first_fork else 0, None)
        outputs.append(tree_output[path][compared])
        expected_outputs.append(expected_output[0, compared])

    results = []
    for output in (torch.cat(outputs).float(), torch.cat(expected_outputs).float()):
        results.append([output, *torch.autograd.grad(output.square().sum(), operands)])
    for actual, expected in zip(*results, strict=True):
        close = (actual - expected).float().norm() <= TOLERANCE * expected.float().norm()
        if not close:  # NaN is not close either.
            raise NotImplementedError("the delta rule's kernel does not hand its state on")


def _random_operands(layer: DeltaLayer, tokens: int, hardware: Hardware) -> list[Tensor]:
    """Return the operands of `TreeDeltaRule`, in the types that a layer gives them."""
    generator = torch.Generator().manual_seed(0)  # The run's own random state stays untouched.
    query, key = normalize(
        torch.randn(2, tokens, layer.key_heads, layer.key_dim, generator=generator), dim=-1
    )
    value = torch.randn(tokens, layer.heads, layer.value_dim, generator=generator)
    log_decay = -MAX_LOG_DECAY * torch.rand(tokens, layer.heads, generator=generator)
    beta = torch.rand(tokens, layer.heads, generator=generator)

    dtype = hardware.dtype
    operands = [query.to(dtype), key.to(dtype), value.to(dtype), log_decay, beta.to(dtype)]
    return [operand.to(hardware.device, copy=True).requires_grad_() for operand in operands]
