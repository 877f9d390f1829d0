"""Make a model's routers choose given experts, while the weights of those experts stay the routers' own.

The weights come from the logits of this very pass, so the router keeps its gradient. This is Rollout Routing
Replay, or R3.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlvr.errors import RunError
from rlvr.models.experts import ExpertLayer, ExpertRecorder
from rlvr.models.probe import objection, own_logits, probe_tokens
from rlvr.training.routing.families import REPLAYED_FAMILIES

PROBE_TOKENS = 16
RouterOutput = tuple[Tensor, Tensor, Tensor]
"""The logits, [tokens, experts], and the weights and the ids of the chosen experts, each [tokens, top k]."""


class Record(NamedTuple):
    """The experts to replay for the tokens of one call of the model."""

    experts: Tensor
    """[tokens, layers, top k]."""
    recorded: Tensor
    """[tokens]. Where it is false, the routers choose for themselves."""


class RouterReplay:
    """Hooks into the routers of a model of one of the `REPLAYED_FAMILIES`.

    Raises:
        RunError: Replaying the model's own choices changes its logits.
    """

    def __init__(self, model: Any, layers: list[ExpertLayer]) -> None:
        self._scoring = REPLAYED_FAMILIES[model.config.get_text_config().model_type]
        self.record: Record | None = None
        """What the routers follow. With None, they choose for themselves."""
        self.comparisons: list[Tensor] | None = None
        """While this is a list, each layer adds how many given experts its router would not have chosen."""

        for layer in layers:
            assert layer.router is not None
            layer.router.register_forward_hook(partial(self._route, layer.number))  # pyright: ignore[reportAttributeAccessIssue] - torch's decorator hides the method's type
        self._probe(model)

    @contextmanager
    def following(self, record: Record | None) -> Iterator[None]:
        """Follow another record inside the block."""
        before = self.record
        self.record = record
        try:
            yield
        finally:
            self.record = before

    @torch.compiler.disable  # Or each layer would be compiled anew for its number.
    def _route(self, layer: int, router: nn.Module, _: Any, output: RouterOutput) -> RouterOutput:
        """Replace a router's choice."""
        if self.record is None:
            return output
        logits, own_weights, own_choice = output
        experts, recorded = self.record
        chosen = torch.where(recorded[:, None], experts[:, layer].long(), own_choice)

        if self.comparisons is not None:
            is_own = (chosen[:, :, None] == own_choice[:, None, :]).any(-1)
            self.comparisons.append((~is_own).sum())
        return logits, self._weights(router, logits.float(), chosen).to(own_weights.dtype), chosen

    def _weights(self, router: nn.Module, logits: Tensor, chosen: Tensor) -> Tensor:
        """Return the [tokens, top k] weights that a router would give to some experts, had it chosen them.

        DeepSeek's groups and biases only take part in the choice, so they are not needed here.
        """
        normalized = getattr(router, "norm_topk_prob", True)
        if self._scoring == "softmax":
            if normalized:  # The other experts' logits cancel out.
                return logits.gather(-1, chosen).softmax(-1)
            return logits.softmax(-1).gather(-1, chosen)

        weights = logits.gather(-1, chosen).sigmoid()
        if normalized:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * getattr(router, "routed_scaling_factor", 1.0)

    @torch.no_grad()
    def _probe(self, model: Any) -> None:
        """Check that the model gives the same logits when it is made to choose what it chose by itself."""
        (tokens,) = probe_tokens(model, PROBE_TOKENS)
        expected, own_choice = ExpertRecorder(model).run(partial(own_logits, model, tokens))

        experts = torch.from_numpy(own_choice).to(expected.device)
        with self.following(Record(experts, recorded=experts.new_ones(PROBE_TOKENS, dtype=torch.bool))):
            reason = objection(model, expected, partial(own_logits, model, tokens))
        if reason:
            raise RunError(
                f"train.router_replay cannot replay this model's own choices ({reason}). Unset it."
            )
