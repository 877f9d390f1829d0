"""Tiny random models, and samples for them. Nothing is downloaded."""

import multiprocessing
import os
import random
import tempfile
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.models.hardware import Hardware
from rlvr.training.config import TrainConfig
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.types import Sample

CPU = Hardware(torch.device("cpu"), torch.float32)
PAD, BOS, EOS, START = range(4)
VOCABULARY = 260
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
SERVABLE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05}  # vLLM's kernels need wider heads.
MIXED = ["sliding_attention", "full_attention"]
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"attention_dropout": 0.5},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 5, "layer_types": MIXED},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "gemma2": {"sliding_window": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 5, "layer_types": MIXED, "num_local_experts": 2, "num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "mamba": {"state_size": 4},
    "rwkv": {"attention_hidden_size": 32},
}
FALL_BACK = {"gemma2", "gpt_oss", "lfm2", "qwen3_5_text", "mamba", "rwkv"}
"""The embedded engine decodes these one prompt at a time."""
OFF_THE_TREE = {"mamba", "rwkv"}
"""The trainer computes these on packed rows."""


def make_tokenizer():
    """One token for each byte. Like Llama 3's, both the tokenizer and its template add a BOS."""
    special = ["<pad>", "<s>", "<|im_end|>", "<|im_start|>"]
    vocabulary = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    )


def make_model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**{"model_type": family} | COMMON | FAMILIES[family] | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def slow_decay(model):
    """Make a gated delta net's state last. At its random rate it fades at once, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    return model


def save_model(folder, family="llama", **changes):
    make_model(family, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_policy(folder, algorithm=None, temperature=1.0, hardware=CPU, **train):
    train = TrainConfig(**{"lr": 1e-3} | train)
    return Learner(TrainerSpec(folder, train, AlgorithmConfig(**algorithm or {}), temperature), hardware)


def own_logprobs(model, prompt, sampled, temperature=1.0):
    """The oracle: the model's own forward pass on one unpadded row."""
    logits = model(input_ids=torch.tensor([prompt + sampled], device=model.device), use_cache=False).logits
    logprobs = (logits[0, len(prompt) - 1 : -1].float() / temperature).log_softmax(-1)
    return logprobs[range(len(sampled)), sampled]


def sample(prompt, sampled, advantage=1.0, group=0, episode=0):
    return Sample(prompt, sampled, [-5.5] * len(sampled), [advantage] * len(sampled), group, episode)


def random_samples(groups=4, size=4, seed=0):
    """Groups with shared prompts. The first has no signal; the others have twins with opposite rewards."""
    rng, samples = random.Random(seed), []
    for group in range(groups):
        prompt = [BOS, START, *rng.choices(range(4, VOCABULARY), k=rng.randint(3, 20))]
        replies = [rng.choices(range(4, VOCABULARY), k=rng.randint(1, 12)) for _ in range(size - 1)]
        advantages = [1.0, *(rng.gauss() for _ in range(size - 2)), -1.0] if group else [0.0] * size
        pairs = zip([*replies, replies[0]], advantages, strict=True)
        samples += [sample(prompt, reply, a, group, episode) for episode, (reply, a) in enumerate(pairs)]
    return samples


def forking_samples():
    """Two groups with prompts longer than the delta rule's chunk, whose replies fork both early and late."""
    tokens = partial(random.Random(0).choices, range(4, VOCABULARY))
    prompt = tokens(k=70)
    reply = tokens(k=80)
    replies = [reply, reply[:2] + tokens(k=9), reply[:1] + tokens(k=3), reply[:75] + tokens(k=2), tokens(k=2)]
    samples = [sample(prompt, each, 1.0 - 0.4 * number, 0, number) for number, each in enumerate(replies)]
    other_prompt = tokens(k=90)
    return [
        *samples,
        sample(other_prompt, tokens(k=6), 1.0, 1),
        sample(other_prompt, tokens(k=4), -1.0, 1, 1),
    ]


def off_policy_samples():
    """Episodes of two calls, whose tokens differ in advantage and in the sampler's probability."""
    rng, samples = random.Random(0), random_samples(3)
    samples += [replace(s, prompt_ids=[*s.prompt_ids, *s.sampled_ids, 9]) for s in samples[::2]]
    return [
        replace(
            s,
            logprobs=[rng.gauss(-5.6, 0.3) for _ in s.sampled_ids],
            advantages=[value * rng.random() for value in s.advantages],
        )
        for s in samples
    ]


LOSSES = {
    "ppo": {"clip_low": 0.001, "clip_high": 0.001, "aggregation": "constant", "entropy_coef": 0.1},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "sequence_mean", "mismatch": "mask"},
    "cispo": {"clip_high": 0.001, "mismatch_level": "sequence"},
    "topr": {"aggregation": "sequence_sum"},
    "likelihood": {"kl_coef": 0.1, "kl_estimator": "k3+"},
}
"""Settings under which each loss clips or weighs something in a second epoch."""


PREFERENCES = {
    loss: {"source": "preferences", "loss": loss, "mismatch": "none"}
    for loss in ("dpo", "ipo", "kto", "bradley_terry", "cost")
}


def random_pairs():
    """Four pairs. The better answer of the first has two calls."""
    samples = [s for s in random_samples(5) if s.group and s.episode < 2]
    samples = [replace(s, advantages=[1.0 - 2 * s.episode] * len(s.sampled_ids)) for s in samples]
    return [*samples, replace(samples[0], prompt_ids=[*samples[0].prompt_ids, 9])]


def gradient_of(updater, samples):
    """Run an update, and return the gradient that reached the optimizer, with the metrics."""
    from rlvr.training.ranks import full_tensor

    seen = []

    def catch(*_):
        seen.append(torch.cat([full_tensor(w.grad).flatten() for w in updater.learner.weights.values()]))

    with updater.learner.optimizer.register_step_pre_hook(catch):
        metrics = updater.update(samples, 1)
    return seen[0], metrics


def state_of(learner):
    """Copy the whole trained weights and their optimizer state."""
    from rlvr.training.ranks import full_tensor

    tensors = {}
    for name, weight in learner.weights.items():
        for part, tensor in ({"weight": weight} | learner.optimizer.state[weight]).items():
            tensors[name, part] = full_tensor(tensor.detach()).to("cpu", copy=True)
    return tensors


def assert_identical(actual, expected):
    """Two dicts of tensors are equal to the bit."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _rank_main(rank, ranks, backend, store, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=ranks)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(function, *arguments, ranks=2, backend="gloo"):
    """Run a function on each of some real ranks, forked from a process that has done the imports."""
    from tests.launching import PRELOADED

    multiprocessing.set_forkserver_preload(PRELOADED)
    method = "spawn" if torch.cuda.is_available() else "forkserver"  # CUDA does not survive a fork.
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank_main,
            (ranks, backend, f"{folder}/store", function, arguments),
            ranks,
            start_method=method,
        )


def assert_same(actual, expected, tolerance=1e-5):
    """Compare relative to the whole tensor, so that entries near zero do not decide."""
    assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-8
