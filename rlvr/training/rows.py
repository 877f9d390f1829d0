"""Let a model that cannot compute a tree take several sequences end to end, in one row without padding.

Whatever in a layer may pass information between tokens is called once for each sequence, on that sequence
alone, so no state can leak into the next. The rest, such as the MLP, takes the whole row at once. FSDP2 still
gathers a layer once for each micro-batch, however many sequences a rank has.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rlvr.models.loading import decoder_layers

TOKEN_WISE_NAMES = ("MLP", "Norm", "NormGated")
"""transformers' classes whose names end like this work on one token at a time."""


class RowSplitter:
    """Makes the token-mixing modules of a model's layers run on one sequence at a time."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        """The lengths of the sequences in the row. With fewer than two, the modules do what they did.

        It must stay set through the backward pass, in which gradient checkpointing runs the layers again.
        """

    def attach(self, model: Any) -> None:
        """Wrap the model's modules, in place."""
        layers = set(decoder_layers(model))
        covered: set[nn.Module] = set()  # Some families count a part of a layer as a layer too.
        for layer in decoder_layers(model):
            for module in layer.children():
                # A layer is a unit of FSDP2, which every rank must call equally often.
                holds_layer = any(inner in layers for inner in module.modules() if inner is not module)
                if module in covered or holds_layer or _is_token_wise(module):
                    continue
                module.forward = partial(self._by_sequence, module.forward)  # pyright: ignore[reportAttributeAccessIssue] - torch's decorator hides the method's type
                covered.update(module.modules())

    @torch.compiler.disable  # A compiled layer must not depend on the lengths.
    def _by_sequence(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a module on each sequence's part of its arguments, and join the outputs."""
        if len(self.lengths) < 2:
            return forward(*arguments, **options)

        outputs = []
        for start, stop in pairwise([0, *accumulate(self.lengths)]):
            cut = partial(_cut, tokens=slice(start, stop), length=sum(self.lengths))
            own_arguments, own_options = tree_map_only(Tensor, cut, (arguments, options))
            outputs.append(forward(*own_arguments, **own_options))

        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs, 1)
        # What follows the hidden states, such as attention's weights, is not used in training.
        hidden_states = torch.cat([output[0] for output in outputs], 1)
        return hidden_states, *[None] * (len(outputs[0]) - 1)


def _is_token_wise(module: nn.Module) -> bool:
    """Tell whether a module is known to work on one token at a time. Any other is taken not to."""
    is_mixture = hasattr(module, "experts")
    is_plain = isinstance(module, nn.Linear | nn.Dropout | nn.Identity)
    return is_mixture or is_plain or type(module).__name__.endswith(TOKEN_WISE_NAMES)


def _cut(tensor: Tensor, tokens: slice, length: int) -> Tensor:
    """Return some tokens' part of a module's argument, for a row of this length."""
    if tensor.shape == (1, 1, length, length):  # an attention mask
        return tensor[:, :, tokens, tokens]
    if tensor.shape[:2] == (1, length):  # hidden states, positions or their embeddings
        return tensor[:, tokens]
    return tensor
