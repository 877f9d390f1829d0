"""A vLLM plugin for tests: experts and the gated delta rule in plain torch, since build.sh leaves them out.

Loading weights, routing, the slots of recurrent states, the scheduler and the HTTP layer stay vLLM's own.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from vllm import _cpu_ops
from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.worker.cpu import standalone_model_runner


def fused_experts(output, hidden, gate_up, down, *rest):
    """Sum each token's chosen experts, by their weights. Only SiLU without biases is served."""
    gate_up_bias, down_bias, weights, chosen, activation, _, weighted_already = rest
    assert (gate_up_bias, down_bias, activation, weighted_already) == (None, None, "silu", False)

    total = torch.zeros_like(hidden, dtype=torch.float32)  # `output` may share memory with `hidden`.
    for expert in range(len(gate_up)):
        tokens, slots = torch.where(chosen == expert)
        gate, up = functional.linear(hidden[tokens], gate_up[expert]).chunk(2, -1)
        result = functional.linear(functional.silu(gate) * up, down[expert])
        total.index_add_(0, tokens, result.float() * weights[tokens, slots, None])
    output.copy_(total)


def gated_delta_net(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    """Run the short convolution and the delta rule, a token at a time, from each request's state.

    vLLM registers this as an operator, whose schema torch reads from the annotations.
    """
    context = get_forward_context()
    if context.attn_metadata is None:  # A warm-up pass.
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    conv_states, states = layer.kv_cache[:2]
    if not is_conv_state_dim_first():
        conv_states = conv_states.transpose(1, 2)
    rate = b.float().sigmoid()
    decay = (-layer.A_log.exp() * functional.softplus(a.float() + layer.dt_bias)).exp()

    for request, (start, stop) in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        slot = int(batch.non_spec_state_indices_tensor[request])
        conv_state = conv_states[slot]  # [channels, kernel - 1]
        state = states[slot]  # [heads, value, key]
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            conv_state.zero_()
            state.zero_()

        window = torch.cat([conv_state, mixed_qkv[start:stop].T], 1)
        conv_state.copy_(window[:, stop - start :])
        mixed = functional.silu(functional.conv1d(window, layer.conv1d.weight, groups=len(window)))
        queries, keys, values = (part[0].float() for part in layer.rearrange_mixed_qkv(mixed.T))
        queries = unit_length(queries, heads=len(state)) * queries.shape[-1] ** -0.5
        keys = unit_length(keys, heads=len(state))

        for token, query, key, value in zip(range(start, stop), queries, keys, values, strict=True):
            state *= decay[token, :, None, None]
            error = value - torch.einsum("hvk,hk->hv", state.float(), key)
            state += torch.einsum("h,hv,hk->hvk", rate[token], error, key)
            core_attn_out[token] = torch.einsum("hvk,hk->hv", state.float(), query)


def unit_length(vectors, heads):
    """Normalise [tokens, key heads, dim], and repeat it for so many value heads."""
    normalised = vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return normalised.repeat_interleave(heads // vectors.shape[1], 1)


class Runner(standalone_model_runner.StandaloneCPUModelRunner):
    """Drives vLLM's capture of routed experts, which otherwise only the GPU's runner does."""

    capture = None

    def initialize_kv_cache(self, kv_cache_config, *arguments, **options):
        super().initialize_kv_cache(kv_cache_config, *arguments, **options)
        if self.vllm_config.aux_output_config.enabled:
            self.capture = get_aux_output_connector(self.model, self.vllm_config)
            self.capture.initialize_output_storage(kv_cache_config)

    def update_requests(self, scheduler_output):
        super().update_requests(scheduler_output)
        if self.capture:
            self.capture.begin_step(scheduler_output.aux_output_connector_metadata)

    def sample_tokens(self, grammar_output):
        step = self.execute_model_state
        pending = self.capture.prepare_output(step.input_batch) if self.capture and step else None
        output = super().sample_tokens(grammar_output)
        if pending and output:
            sampled = np.array([len(ids) for ids in output.sampled_token_ids])
            pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output


def install():
    """Put the replacements in place. vLLM calls this in each of its processes."""
    cpu_moe.cpu_fused_moe = fused_experts
    gdn_attention.cpu_gdn_attention_core = gated_delta_net
    standalone_model_runner.StandaloneCPUModelRunner = Runner

    # Weights keep their plain layout, which some CPUs would repack for the missing kernels.
    cpu_moe.CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
    vars(_cpu_ops).pop("causal_conv1d_weight_pack", None)

    unsupported = VllmConfig._get_standalone_cpu_model_runner_unsupported_features

    def still_unsupported(config):
        return [feature for feature in unsupported(config) if not feature.startswith("routed-expert")]

    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = still_unsupported
