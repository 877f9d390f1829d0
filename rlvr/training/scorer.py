"""Run a model on a micro-batch, and return the log-probability or the value of each sampled token.

Two fast paths plug into the transformers model, which is not rewritten. The token tree computes a shared
prefix once. The chunked head makes logits only where a token was sampled, and only a chunk at a time. Each is
silently wrong for some families of models, so it is used only if it has matched the model's own forward pass
at start-up.

With context parallelism, the layers compute this rank's slice of the tree, and the head an equal share of the
sampled tokens. Every rank of the group returns the results for all of them.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlvr.algorithms.distillation import target_ids
from rlvr.algorithms.tensors import on_device
from rlvr.errors import RunError
from rlvr.models.probe import layer_types, objection, probe_tokens, try_hook
from rlvr.models.recurrence_hook import hook_recurrence
from rlvr.models.tower import Tower
from rlvr.training.attention.flex import AttentionShape
from rlvr.training.context import Context
from rlvr.training.layout import Layout, as_packed_rows, as_single_rows, as_tree, with_images
from rlvr.training.logprobs import logprobs_from_logits, top_k_from_logits
from rlvr.training.packing import path_of
from rlvr.training.recurrence.check import DeltaLayer, check_kernels
from rlvr.training.recurrence.delta_rule import CHUNK
from rlvr.training.recurrence.tree import RECURRENT_LAYERS
from rlvr.training.routing.routing import Routing
from rlvr.training.rows import RowSplitter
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
        routing: The hooks on the routers of a policy that is a mixture of experts.
        tower: The vision tower of a model that sees images. Its weights belong to this root module.
    """

    def __init__(
        self,
        model: Any,
        temperature: float,
        *,
        fast: bool = True,
        routing: Routing | None = None,
        tower: Tower | None = None,
    ) -> None:
        super().__init__()
        self.model: Any = model.eval()  # Dropout would make the trainer disagree with the sampler.
        self.temperature = temperature
        self.routing = routing
        self.tower = tower
        self.device: torch.device = model.device
        """Where the model computes. Its weights may be offloaded to the host meanwhile."""

        self.tree = False
        """Whether a micro-batch is a token tree. Otherwise each sequence is a row."""
        self.packed_rows = False
        """Whether rows lie end to end in one call of the model. Otherwise each has a call of its own."""
        self.chunked_head = False
        """Whether the head runs in chunks. Otherwise the model makes the logits of all positions at once."""
        self.flex = False
        """Whether a tree's attention may use FlexAttention. The `Learner` checks that, and sets this."""
        self.fused_head = False
        """Whether compiled kernels turn logits into log-probabilities. The `Learner` sets this too."""
        self.attention_shapes: set[AttentionShape] = set()
        """The shapes of the model's attention layers, as the tree's probe saw them."""
        self._delta_layers: set[DeltaLayer] = set()
        """The same for the recurrent layers."""
        self._varlen = False
        """Whether the delta rule's kernel takes sequences end to end."""
        self._why_no_tree = "its fast paths are off"
        self._splitter = RowSplitter()
        self._context_group: dist.ProcessGroup | None = None

        if fast:
            with torch.no_grad():
                self._probe_layouts()
                self._probe_head()

    def split_context(self, group: dist.ProcessGroup | None, tensor_ranks: int = 1) -> None:
        """Share every later micro-batch with the other ranks of a group, who must be given the same samples.

        Args:
            group: The context-parallel ranks, or None for no others.
            tensor_ranks: How many ranks tensor parallelism splits the attention heads among first.

        Raises:
            RunError: The model cannot be split among so many ranks.
        """
        self._context_group = group
        context = self._context
        if context.size > 1:
            self._check_context(tensor_ranks)

        # FlexAttention is to be checked with the heads that it will get.
        shapes = set()
        for shape in self.attention_shapes:
            operands = [(context.own_heads(heads // tensor_ranks), size) for heads, size in shape.operands]
            shapes.add(shape._replace(operands=tuple(operands)))
        self.attention_shapes = shapes

    def _check_context(self, tensor_ranks: int) -> None:
        """Refuse a model that is off the tree, or whose heads the context ranks cannot divide."""
        context = self._context
        refusal = (
            f"train.parallel.context={context.size} cannot split this {self.model.config.model_type} model"
        )
        if not self.tree:
            raise RunError(
                f"{refusal}, which does not train on the token tree: {self._why_no_tree}. "
                "Set train.parallel.context=1."
            )
        head_counts = {shape.operands[0][0] // tensor_ranks for shape in self.attention_shapes}
        head_counts |= {layer.heads for layer in self._delta_layers}
        if any(heads % context.size for heads in head_counts):
            counts = " and ".join(map(str, sorted(head_counts)))
            raise RunError(f"{refusal}. Choose a number that divides the heads of its layers: {counts}.")

    @property
    def branch_tokens(self) -> int:
        """The least that a branch costs, in tokens: the delta rule gives it a state and a chunk."""
        return CHUNK if self.tree and self._delta_layers else 0

    @property
    def _context(self) -> Context:
        """This rank's place among those that share a micro-batch."""
        return Context(self.device, self._context_group)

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
        layout, select = self._places(samples)
        sampled_ids = np.concatenate([np.asarray(sample.sampled_ids) for sample in samples], dtype=np.int64)
        context = self._context
        share = context.shares(len(sampled_ids))[context.rank]
        targets = on_device(sampled_ids[share], self.device)
        # Only the update's own pass compares the policy with a target.
        other_ids = target_ids(samples) if torch.is_grad_enabled() else None
        others = None if other_ids is None else on_device(other_ids[share], self.device)

        def read(logits: Tensor, rows: slice) -> Tensor:
            if top_k:
                return top_k_from_logits(logits, top_k, self.temperature)
            other_rows = None if others is None else others[rows]
            return logprobs_from_logits(
                logits,
                targets[rows],
                self.temperature,
                entropy=entropy,
                others=other_rows,
                fused=self.fused_head,
            )

        if self.chunked_head:
            # For more than the sampled tokens, autograd saves several fp32 tensors of the logits' size. And
            # kept chunks would be memory that context parallelism does not divide.
            keeps_none = entropy or others is not None or context.size > 1
            hidden = select(_run(self._hidden_states, layout))
            results = self._read_in_chunks(hidden, read, kept_chunks=0 if keeps_none else KEPT_CHUNKS)
        else:
            results = read(select(_run(self._model_output, layout)), slice(None))
        return context.join_shares(self._through_tower(results), len(sampled_ids))

    def _through_tower(self, results: Tensor) -> Tensor:
        """Return the same values, but so that a trained tower gets a gradient even if there was no image.

        FSDP2 reduces the gradients that a rank has, and the job would hang if the ranks had different ones.
        """
        if not self.tower or self.tower.frozen or not torch.is_grad_enabled():
            return results
        return results + sum(weight.flatten()[:0].sum() for weight in self.tower.weights())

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

    def _places(self, samples: Sequence[Sample]) -> tuple[Layout, Callable[[Tensor], Tensor]]:
        """Lay samples out for the model, and find the outputs that predict their sampled tokens.

        Returns:
            The layout, and a function from this rank's outputs, [tokens, dim], to those for its share of the
            sampled tokens. In a tree an output can repeat: a prompt's last token predicts the first token of
            every reply.
        """
        sequences = [path_of(sample) for sample in samples]
        layout = self._lay_out(sequences)
        images = [placed for sample in samples for placed in sample.images]
        if images:
            assert self.tower, "the gateway refuses images for a model that sees none"
            self.tower.check(images)
            layout = with_images(layout, sequences, self.tower)
        if self.routing:
            self.routing.lay_out(samples, layout.paths, layout.held)

        # The output at one token predicts the next, so a reply's outputs start at its prompt's last token.
        pairs = zip(layout.paths, samples, strict=True)
        indices = np.concatenate([path[len(sample.prompt_ids) - 1 :] for path, sample in pairs])

        # Sampled tokens cluster, so one rank's slice may be all prompt and another's all reply. The ranks
        # therefore trade outputs, until each has as many for the head.
        context = self._context
        wanted = [indices[share] for share in context.shares(len(indices))]
        return layout, context.fetcher(layout.length, wanted)

    def _lay_out(self, sequences: Sequence[Any]) -> Layout:
        """Lay sequences out in the fastest way that is right for this model."""
        if self.tree:
            return as_tree(sequences, self._context, flex=self.flex, varlen=self._varlen)
        if self.packed_rows:
            return as_packed_rows(sequences, self.device, self._splitter)
        return as_single_rows(sequences, self.device)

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

    def _probe_layouts(self) -> None:
        """Choose the fastest layout in which two branches and a second root give what each gives alone."""
        trunk, left, right, other_root = probe_tokens(self.model, 6, 5, 4, 7)
        sequences = [trunk + left, trunk + right, other_root]
        outputs_alone = []
        for sequence in sequences:
            inputs = {"input_ids": on_device([sequence], self.device), "use_cache": False}
            outputs_alone.append(self._model_output(inputs)[0])
        expected = torch.cat(outputs_alone)

        hook_recurrence(self.model)
        reason = try_hook(self.model, expected, partial(self._try_tree, sequences), RECURRENT_LAYERS)
        self.tree = reason is None
        if reason is None:
            return
        self._why_no_tree = reason
        log.warning(f"Training on plain rows, which is slower: this model cannot share prompts ({reason}).")

        reason = objection(self.model, expected, partial(self._try_packed_rows, sequences))
        self.packed_rows = reason is None
        if reason:
            self._splitter.lengths = []
            log.warning(f"Each row has a forward pass of its own: this model cannot pack them ({reason}).")

    def _try_tree(self, sequences: list[list[int]]) -> Tensor:
        """Return the sequences' outputs from a tree. Raise an error if it cannot serve the recurrence."""
        layout = as_tree(sequences, self._context, flex=False, varlen=False)
        outputs = _run(self._model_output, layout)
        layout.recurrence.check_served(layer_types(self.model))

        self.attention_shapes = layout.attention.shapes
        self._delta_layers = set(layout.recurrence.delta_layers)
        if self._delta_layers:
            self._varlen = check_kernels(self._delta_layers, self.device)
        return outputs[np.concatenate(layout.paths)]

    def _try_packed_rows(self, sequences: list[list[int]]) -> Tensor:
        """Return the sequences' outputs from packed rows."""
        if "chunked_attention" in layer_types(self.model):
            # Its mask would count the chunks from the first row's start, which a short probe cannot show.
            raise NotImplementedError("its attention is in chunks")
        self._splitter.attach(self.model)
        layout = as_packed_rows(sequences, self.device, self._splitter)
        return _run(self._model_output, layout)[np.concatenate(layout.paths)]

    def _probe_head(self) -> None:
        """Turn the chunked head on if `_head` gives the model's own logits, both ordinary and large ones."""
        (inputs,) = self._lay_out(probe_tokens(self.model, 4)).calls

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
        layout, select = self._places(samples)
        hidden = select(_run(self._model_output, layout))
        values = self.model.score(hidden)[:, 0].float()
        values = self._through_tower(values)
        return self._context.join_shares(values, sum(len(sample.sampled_ids) for sample in samples))

    def _model_output(self, inputs: dict[str, Any]) -> Tensor:
        """Return the last hidden states, [rows, tokens, hidden_size].

        The classifier's own output would be only the score of each row's last token.
        """
        return self.model.base_model(**inputs).last_hidden_state

    def _probe_head(self) -> None:
        """Leave the chunked head off: one number for each token needs no chunks."""


def _run(compute: Callable[[dict[str, Any]], Tensor], layout: Layout) -> Tensor:
    """Make a layout's calls of a model, and return the outputs at this rank's tokens, [tokens, dim]."""
    outputs = [compute(inputs).squeeze(0) for inputs in layout.calls]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
