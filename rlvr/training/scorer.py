"""Run a model on a micro-batch, and return the log-probability or the value of each sampled token.

Two fast paths plug into the transformers model, which is not rewritten. The token tree computes a shared
prefix once. The chunked head makes logits only where a token was sampled, and only a chunk at a time. Each is
silently wrong for some families of models, so it is used only if it has matched the model's own forward pass
at start-up.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlvr.algorithms.distillation import target_ids
from rlvr.algorithms.tensors import on_device
from rlvr.models.attention_hook import row_inputs
from rlvr.models.probe import objection, probe_tokens, try_hook
from rlvr.training.attention.flex import AttentionShape
from rlvr.training.attention.tree import TreeAttention
from rlvr.training.logprobs import logprobs_from_logits, top_k_from_logits
from rlvr.training.packing import Tree, pad_rows, path_of
from rlvr.types import Sample

log = logging.getLogger(__name__)

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
"""Tokens times vocabulary. For a vocabulary of 150,000, a GPU's chunk is about 900 tokens."""
KEPT_CHUNKS = 4
"""So many chunks keep their logits for the backward pass. Any further chunk computes them again."""
PROBE_MAGNIFICATION = 64
"""The head is also probed on hidden states times this, since a soft cap hardly changes ordinary logits."""


class Scorer(nn.Module):
    """A causal language model that takes samples, and returns the log-probabilities of their tokens.

    This is the root module for FSDP2, so the head's weights are still gathered when the chunks use them.

    Args:
        model: A transformers model.
        temperature: The temperature at which the tokens were sampled.
        fast: Whether to probe the fast paths, and turn on those that are right for this model.
    """

    def __init__(self, model: Any, temperature: float, *, fast: bool = True) -> None:
        super().__init__()
        self.model: Any = model.eval()  # Dropout would make the trainer disagree with the sampler.
        self.temperature = temperature
        self.device: torch.device = model.device
        """Where the model computes. Its weights may be offloaded to the host meanwhile."""

        self.tree = False
        """Whether a micro-batch is a token tree. Otherwise it is padded rows."""
        self.chunked_head = False
        """Whether the head runs in chunks. Otherwise the model makes the logits of all positions at once."""
        self.flex = False
        """Whether a tree's attention may use FlexAttention. The `Learner` checks that, and sets this."""
        self.attention_shapes: set[AttentionShape] = set()
        """The shapes of the model's attention layers, as the tree's probe saw them."""

        if fast:
            with torch.no_grad():
                self._probe_tree()
                self._probe_head()

    def forward(self, samples: Sequence[Sample], *, entropy: bool = False, top_k: int = 0) -> Tensor:
        """Return the log-probabilities of the samples' sampled tokens, one sample after another.

        Args:
            samples: One micro-batch.
            entropy: Whether to return the entropy of each token's whole distribution too.
            top_k: If above 0, return so many likeliest tokens instead, as `top_k_from_logits` does.

        Returns:
            [sampled tokens] in fp32. With `entropy` or a sample's `kl_target`, there are more rows, as
            `logprobs_from_logits` gives them.
        """
        inputs, indices = self._places(samples)
        sampled_ids = np.concatenate([np.asarray(sample.sampled_ids) for sample in samples], dtype=np.int64)
        targets = on_device(sampled_ids, self.device)
        # Only the update's own pass compares the policy with a target.
        other_ids = target_ids(samples) if torch.is_grad_enabled() else None
        others = None if other_ids is None else on_device(other_ids, self.device)

        def read(logits: Tensor, rows: slice) -> Tensor:
            if top_k:
                return top_k_from_logits(logits, top_k, self.temperature)
            other_rows = None if others is None else others[rows]
            return logprobs_from_logits(
                logits, targets[rows], self.temperature, entropy=entropy, others=other_rows
            )

        if not self.chunked_head:
            return read(_select_tokens(self._model_output(inputs), indices), slice(None))

        # For more than the sampled tokens, autograd saves several fp32 tensors of the logits' size.
        kept_chunks = 0 if entropy or others is not None else KEPT_CHUNKS
        hidden = _select_tokens(self._hidden_states(inputs), indices)
        return self._read_in_chunks(hidden, read, kept_chunks)

    def _read_in_chunks(
        self, hidden: Tensor, read: Callable[[Tensor, slice], Tensor], kept_chunks: int
    ) -> Tensor:
        """Run the head in chunks, so that the memory for logits does not grow with the number of tokens.

        Args:
            hidden: [sampled tokens, hidden_size], the state before each sampled token.
            read: Takes the logits of some tokens, and their place among all. It returns `forward`'s result.
            kept_chunks: How many chunks keep what they need for the backward pass.
        """
        vocabulary = self.model.get_output_embeddings().weight.shape[0]
        chunk_tokens = max(1, LOGITS_PER_CHUNK[hidden.device.type] // vocabulary)

        def score(chunk: Tensor, rows: slice) -> Tensor:
            return read(self._head(chunk), rows)

        results: list[Any] = []
        for number, chunk in enumerate(hidden.split(chunk_tokens)):
            rows = slice(number * chunk_tokens, (number + 1) * chunk_tokens)
            if number < kept_chunks:
                results.append(score(chunk, rows))
            else:
                results.append(checkpoint(score, chunk, rows, use_reentrant=False))
        return torch.cat(results, -1)

    def _places(self, samples: Sequence[Sample]) -> tuple[dict[str, Any], Tensor]:
        """Lay samples out for the model, and find the outputs that predict their sampled tokens.

        Returns:
            The model's arguments, and [sampled tokens] indices into its flattened output. In a tree an index
            can repeat: a prompt's last token predicts the first token of every reply.
        """
        inputs, paths = self._lay_out([path_of(sample) for sample in samples])
        # The output at one token predicts the next, so a reply's outputs start at its prompt's last token.
        indices = [path[len(sample.prompt_ids) - 1 :] for path, sample in zip(paths, samples, strict=True)]
        return inputs, on_device(np.concatenate(indices), self.device)

    def _lay_out(self, sequences: Sequence[Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Return the model's arguments, and where each sequence's tokens are in its flattened output."""
        if self.tree:
            tree = Tree.of(sequences)
            attention = TreeAttention(tree, self.device, flex=self.flex)
            return row_inputs(attention.tokens, attention.positions, attention), tree.paths

        rows, paths = pad_rows(sequences)
        return {"input_ids": on_device(rows, self.device), "use_cache": False}, paths

    def _model_output(self, inputs: dict[str, Any]) -> Tensor:
        """Return the model's own logits at every position, [rows, tokens, vocabulary]."""
        return self.model(**inputs).logits

    def _hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        """Return what the model feeds its head, [rows, tokens, hidden_size], without making any logits.

        Catching the head's input needs no knowledge of how a family of models gets there.
        """
        caught = []

        def catch(hidden: Tensor) -> Tensor:
            caught.append(hidden)
            return hidden[:, :0]  # The head gets no positions to work on.

        self._run_with_head_input(inputs, catch)
        return caught[0]

    def _run_with_head_input(self, inputs: dict[str, Any], replace: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the model's logits, with `replace` applied to the hidden states that it feeds its head."""
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, arguments: replace(arguments[0])):
            return self.model(**inputs).logits

    def _head(self, hidden: Tensor) -> Tensor:
        """Turn hidden states, [..., hidden_size], into logits, [..., vocabulary].

        Some families change the logits after the head's own module, so that is repeated here.
        """
        config = self.model.config.get_text_config()
        logits = self.model.get_output_embeddings()(hidden)

        multiplier = getattr(config, "logit_scale", None) or 1  # Cohere
        divisor = getattr(config, "logits_scaling", None) or 1  # Granite
        scale = multiplier / divisor
        if scale != 1:
            logits = logits * scale

        cap = getattr(config, "final_logit_softcapping", None)  # Gemma 2
        if cap:
            logits = (logits / cap).tanh() * cap
        return logits

    def _probe_tree(self) -> None:
        """Turn the tree on if two branches and a second root give the outputs that each gives alone.

        They do not with recurrent layers, for example, which carry one branch's state into the next.
        """
        trunk, left, right, other_root = probe_tokens(self.model, 6, 5, 4, 7)
        sequences = [trunk + left, trunk + right, other_root]

        # `self.tree` is still off, so these are plain rows.
        outputs_alone = []
        for sequence in sequences:
            inputs, _ = self._lay_out([sequence])
            outputs_alone.append(self._model_output(inputs)[0])

        def outputs_in_tree() -> Tensor:
            inputs, paths = self._lay_out(sequences)
            self.attention_shapes = inputs["attend"].shapes  # The forward pass fills this set.
            return self._model_output(inputs)[0, np.concatenate(paths)]

        self.tree = True
        reason = try_hook(self.model, torch.cat(outputs_alone), outputs_in_tree)
        if reason:
            self.tree = False
            log.warning(
                f"Training on plain rows, which is slower: this model cannot share prompts ({reason})."
            )

    def _probe_head(self) -> None:
        """Turn the chunked head on if `_head` gives the model's own logits, both ordinary and large ones."""
        inputs, _ = self._lay_out(probe_tokens(self.model, 4))

        def magnify(hidden: Tensor) -> Tensor:
            return hidden * PROBE_MAGNIFICATION

        expected = self.model(**inputs).logits
        reason = objection(self.model, expected, lambda: self._head(self._hidden_states(inputs)))
        if not reason:
            expected = self._run_with_head_input(inputs, magnify)
            reason = objection(self.model, expected, lambda: self._head(magnify(self._hidden_states(inputs))))

        self.chunked_head = reason is None
        if reason:
            log.warning(f"The output head runs on all positions at once, which takes more memory ({reason}).")


class ValueScorer(Scorer):
    """A sequence classifier with one label, such as a critic, that returns a value for each sampled token."""

    def forward(self, samples: Sequence[Sample], *, entropy: bool = False, top_k: int = 0) -> Tensor:
        """Return the value of the state before each sampled token, as [sampled tokens] in fp32.

        Values have no distribution, so `entropy` and `top_k` are ignored.
        """
        inputs, indices = self._places(samples)
        hidden = _select_tokens(self._model_output(inputs), indices)
        return self.model.score(hidden)[:, 0].float()

    def _model_output(self, inputs: dict[str, Any]) -> Tensor:
        """Return the last hidden states, [rows, tokens, hidden_size].

        The classifier's own output would be only the score of each row's last token.
        """
        return self.model.base_model(**inputs).last_hidden_state

    def _probe_head(self) -> None:
        """Leave the chunked head off: one number for each token needs no chunks."""


def _select_tokens(output: Tensor, indices: Tensor) -> Tensor:
    """Take [indices, dim] from a model's output of [rows, tokens, dim], by index into its flattened rows."""
    return output.flatten(0, 1).index_select(0, indices)
