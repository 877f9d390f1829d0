"""The log-probabilities of sampled tokens, by the fastest path that is right for the model."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlvr.algorithms.tensors import on_device
from rlvr.models.attention_hook import row_inputs
from rlvr.models.probe import objection, probe_tokens, try_hook
from rlvr.training.attention.tree import TreeAttention
from rlvr.training.logprobs import pick
from rlvr.training.packing import Tree, path_of
from rlvr.types import Sample

log = logging.getLogger(__name__)

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
KEPT_CHUNKS = 4
"""The logits of any further chunks are computed again in the backward pass."""


class Scorer(nn.Module):
    """Wraps a causal model, and is the root module for FSDP2, so the chunked head runs inside it.

    Both fast paths are probed at the start. Without `tree`, samples are padded rows; without
    `chunked_head`, the model computes the logits of all positions itself.
    """

    def __init__(self, model: Any, temperature: float, *, fast: bool = True) -> None:
        super().__init__()
        self.model: Any = model.eval()  # Dropout would make the trainer disagree with the sampler.
        self.temperature = temperature
        self.device: torch.device = model.device  # where it computes; its weights may wait elsewhere
        self.tree = False
        self.chunked_head = False
        self.flex = False
        self.attention_shapes: set[tuple[tuple[int, int], ...]] = set()
        if fast:
            with torch.no_grad():
                self._probe_tree()
                self._probe_head()

    def forward(self, samples: Sequence[Sample], *, entropy: bool = False) -> Tensor:
        """Return the log-probabilities of all the samples' sampled tokens, one sample after another.

        With `entropy`, they are the first of two rows.
        """
        inputs, index = self._places(samples)
        sampled = np.concatenate([np.asarray(sample.sampled_ids) for sample in samples], dtype=np.int64)
        targets = on_device(sampled, self.device)
        if not self.chunked_head:
            logits = self._outputs(inputs).flatten(0, 1).index_select(0, index)
            return pick(logits, targets, self.temperature, entropy=entropy)
        hidden = self._hidden_states(inputs).flatten(0, 1).index_select(0, index)
        size = max(
            1, LOGITS_PER_CHUNK[index.device.type] // self.model.get_output_embeddings().weight.shape[0]
        )

        def score(hidden: Tensor, targets: Tensor) -> Tensor:
            return pick(self._head(hidden), targets, self.temperature, entropy=entropy)

        kept = 0 if entropy else KEPT_CHUNKS
        chunks: list[Any] = [
            score(*chunk) if number < kept else checkpoint(score, *chunk, use_reentrant=False)
            for number, chunk in enumerate(zip(hidden.split(size), targets.split(size), strict=True))
        ]
        return torch.cat(chunks, -1)

    def _places(self, samples: Sequence[Sample]) -> tuple[dict[str, Any], Tensor]:
        """Return the model's arguments, and the places in its output that precede the sampled tokens."""
        inputs, paths = self._lay_out([path_of(sample) for sample in samples])
        places = [path[len(sample.prompt_ids) - 1 :] for path, sample in zip(paths, samples, strict=True)]
        return inputs, on_device(np.concatenate(places), self.device)

    def _outputs(self, inputs: dict[str, Any]) -> Tensor:
        """Return the model's own output at every position."""
        return self.model(**inputs).logits

    def _lay_out(self, sequences: Sequence[Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Return the model's arguments, and where each sequence's tokens are in its flattened output."""
        device = self.device
        if self.tree:
            tree = Tree.of(sequences)
            attend = TreeAttention(tree, device, flex=self.flex)
            return row_inputs(attend.tokens, attend.positions, attend), tree.paths
        # Padding is on the right, where no real token can see it, so no mask is needed.
        rows = np.zeros((len(sequences), max(map(len, sequences))), dtype=np.int64)
        for row, sequence in zip(rows, sequences, strict=True):
            row[: len(sequence)] = np.asarray(sequence)
        paths = [np.arange(len(sequence)) + i * rows.shape[1] for i, sequence in enumerate(sequences)]
        return {"input_ids": on_device(rows, device), "use_cache": False}, paths

    def _run_with_head_input(self, inputs: dict[str, Any], replace: Callable[[Tensor], Tensor]) -> Tensor:
        """Run the model, with `replace` applied to what it feeds its output head."""
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, arguments: replace(arguments[0])):
            return self.model(**inputs).logits

    def _hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        """Run the model up to its output head, which gets no positions to work on."""
        caught = []
        self._run_with_head_input(inputs, lambda hidden: caught.append(hidden) or hidden[:, :0])
        return caught[0]

    def _head(self, hidden: Tensor) -> Tensor:
        """Turn hidden states into logits, scaled or capped as the model's config says."""
        config = self.model.config.get_text_config()
        logits = self.model.get_output_embeddings()(hidden)
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    def _probe_tree(self) -> None:
        """Turn the tree on if two branches and a second root give the logits that each gives alone."""
        trunk, left, right, other = probe_tokens(self.model, 6, 5, 4, 7)
        sequences = [trunk + left, trunk + right, other]
        expected = torch.cat([self._outputs(self._lay_out([sequence])[0])[0] for sequence in sequences])

        def compute() -> Tensor:
            inputs, paths = self._lay_out(sequences)
            self.attention_shapes = inputs["attend"].shapes
            return self._outputs(inputs)[0, np.concatenate(paths)]

        self.tree = True
        if reason := try_hook(self.model, expected, compute):
            self.tree = False
            log.warning(
                f"Training on plain rows, which is slower: this model cannot share prompts ({reason})."
            )

    def _probe_head(self) -> None:
        """Turn the chunked head on if it matches the model's, also where logits are large enough to cap."""
        inputs, _ = self._lay_out(probe_tokens(self.model, 4))
        reason = objection(
            self.model, self.model(**inputs).logits, lambda: self._head(self._hidden_states(inputs))
        ) or objection(
            self.model,
            self._run_with_head_input(inputs, lambda hidden: hidden * 64),
            lambda: self._head(self._hidden_states(inputs) * 64),
        )
        self.chunked_head = reason is None
        if reason:
            log.warning(f"The output head runs on all positions at once, which takes more memory ({reason}).")


class ValueScorer(Scorer):
    """Wraps a sequence classifier, whose head then scores the state before each sampled token."""

    def forward(self, samples: Sequence[Sample], *, entropy: bool = False) -> Tensor:
        """Return the values, one sample after another."""
        inputs, index = self._places(samples)
        return self.model.score(self._outputs(inputs).flatten(0, 1).index_select(0, index))[:, 0].float()

    def _outputs(self, inputs: dict[str, Any]) -> Tensor:
        """Return what the head reads."""
        return self.model.base_model(**inputs).last_hidden_state

    def _probe_head(self) -> None:
        """One number for each token needs no chunks."""
