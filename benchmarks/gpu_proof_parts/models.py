"""Models of Qwen3's architecture with random weights, and a tokenizer for them. Nothing is downloaded."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.gpu_proof_parts.bench import Bench
from rlvr.models.hardware import Hardware
from rlvr.utils.files import atomic_folder

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
BYTE_VOCABULARY = 3 + 256
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def choose_hardware(bench: Bench, precision: str | None = None) -> Hardware:
    """Return the proof's device. The full form never falls back to the CPU."""
    return Hardware.choose(bench.size.device, precision or bench.size.precision)


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """Make a tokenizer with Qwen's chat format, and one token for each byte."""
    special = [PAD, START, END]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=PAD, eos_token=END, chat_template=CHAT_TEMPLATE
    )


def random_model(bench: Bench, **changes: int) -> Path:
    """Return the folder of a model of the proof's shape, with changes. The first part to ask makes it."""
    shape = bench.size.shape | changes
    folder = bench.folder / f"model-{'-'.join(map(str, shape.values()))}"
    if folder.exists():
        return folder

    tokenizer = byte_tokenizer()
    config = AutoConfig.for_model(
        "qwen3",
        **shape,
        max_position_embeddings=40_960,
        rope_theta=1_000_000,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with choose_hardware(bench).device:  # A CPU takes many seconds to draw 0.6B numbers.
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with atomic_folder(folder, durable=False) as partial:
        model.to("cpu").save_pretrained(partial)
        tokenizer.save_pretrained(partial)
    torch.cuda.empty_cache()
    return folder
