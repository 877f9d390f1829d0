"""Models that cannot use the tree train on rows without padding, and no row sees another."""

import pytest
import torch
import torch.distributed as dist

from rlvr.training.update import Updater
from tests.tiny import (
    assert_same,
    gradient_of,
    make_model,
    make_policy,
    on_ranks,
    own_logprobs,
    random_samples,
    sample,
    save_model,
)

MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
MODELS = {
    "mamba beside attention": MAMBA_2 | {"model_type": "bamba", "attn_layer_indices": [1]},
    "a mask for a window": {
        "model_type": "recurrent_gemma",
        "num_hidden_layers": 3,
        "attention_window_size": 6,
    },
    "a bias by distance": {"model_type": "bloom"},
    "attention in chunks": {"model_type": "llama4_text", "attention_chunk_size": 32, "num_local_experts": 2},
}
CALL_FOR_EACH_ROW = ["a bias by distance", "attention in chunks"]


def uneven_samples():
    """Rows of 4, 24 and 30 tokens. The last is an episode of two calls."""
    first_call = sample([30] * 9, [31, 32], 0.5, group=2)
    return [
        sample([4, 5, 6], [7, 8]),
        sample(list(range(10, 30)), [5, 6, 7, 8, 9], -1.0, group=1),
        first_call,
        sample([*first_call.prompt_ids, *first_call.sampled_ids, 9], list(range(40, 59)), 0.5, group=2),
    ]


@pytest.mark.parametrize("name", MODELS)
def test_rows_have_no_padding_and_the_gradient_of_each_alone(tmp_path, name):
    samples = uneven_samples()
    model = make_model("qwen3", **MODELS[name])
    weighted = [own_logprobs(model, s.prompt_ids, s.sampled_ids) * s.advantages[0] for s in samples]
    (-torch.cat(weighted).mean()).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()])

    folder = save_model(tmp_path, "qwen3", **MODELS[name])
    policy = make_policy(folder, {"mismatch": "none"}, gradient_checkpointing=True, max_grad_norm=None)
    calls = []
    embeddings = policy.scorer.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].numel()))
    gradient, metrics = gradient_of(Updater(policy), samples)

    assert_same(gradient, expected)
    assert calls == ([4, 24, 30] if name in CALL_FOR_EACH_ROW else [58])
    assert metrics["trained_tokens"] == 58


def test_no_state_reaches_the_next_row(tiny):
    scorer = make_policy(tiny("mamba")).scorer
    last = sample([20, 21], [22, 23])
    after_one, after_another = (scorer([sample([token] * 5, [6]), last])[1:] for token in (4, 5))
    assert torch.equal(after_one, after_another)


def sharded_gradient(folder):
    updater = Updater(make_policy(folder, gradient_checkpointing=True, micro_batch_tokens=100))
    return gradient_of(updater, [*random_samples(3), sample([4] * 90, [5], group=9)])[0]


def check_sharded_gradient(folder, expected):
    assert dist.get_world_size() == 2
    assert_same(sharded_gradient(folder), expected)


def test_ranks_with_different_numbers_of_single_rows_stay_in_step(tmp_path):
    folder = save_model(tmp_path, "qwen3", **MODELS["a bias by distance"])
    on_ranks(check_sharded_gradient, folder, sharded_gradient(folder))
