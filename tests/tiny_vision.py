"""Tiny random vision-language models with their processors. Nothing is downloaded.

The tokenizer is that of `tests.tiny`, with each family's tokens for images.
"""

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from rlvr.images import Image, PlacedImage, collapsed
from rlvr.tokens import TokenArray
from tests.tiny import COMMON, FAMILIES, VOCABULARY, make_tokenizer, slow_decay

IMAGE = VOCABULARY
"""The placeholder's id in every family."""
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed, width=24, height=16):
    """Return an image of noise."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1"))


def make_processor(family):
    """SmolVLM's cuts an image into up to 4 tiles of 4 tokens, and adds the whole. Qwen's has 8x8 a token."""
    tokenizer = make_tokenizer()
    if family == "idefics3":
        tokenizer.add_special_tokens({"additional_special_tokens": SMOL_TOKENS})
        tokenizer.chat_template = TEMPLATE.replace("IMAGE", "<image>")
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        options = {"tokenizer": tokenizer, "image_seq_len": 4, "chat_template": tokenizer.chat_template}
        return transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), **options)

    tokenizer.add_special_tokens({"additional_special_tokens": QWEN_TOKENS})
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    kind = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
    videos = transformers.Qwen3VLVideoProcessor if kind == "Qwen3VL" else transformers.Qwen2VLVideoProcessor
    return getattr(transformers, f"{kind}Processor")(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        videos(**sizes),
        chat_template=tokenizer.chat_template,
    )


def make_config(family, **changes):
    """`changes` are to the language model, as `tests.tiny.SERVABLE` is."""
    text = COMMON | {"vocab_size": VOCABULARY + 8} | changes
    tower = {"hidden_size": 64, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.1}
    if family == "idefics3":
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
        options = {"scale_factor": 2, "pad_token_id": text["pad_token_id"], "initializer_range": 0.1}
        text["model_type"] = "llama"
    else:
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": text["hidden_size"]}
        options = {"video_token_id": IMAGE + 1, "vision_start_token_id": IMAGE + 2}
        options |= {"vision_end_token_id": IMAGE + 3}
        eighth = text["head_dim"] // 8
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2 * eighth, eighth, eighth]}
        if family.startswith("qwen3"):
            rope["mrope_interleaved"] = True  # vLLM reads what transformers assumes.
        text["rope_parameters"] = rope | {"partial_rotary_factor": 1.0}

    if family == "qwen2_vl":
        tower |= {"embed_dim": 64, "hidden_size": text["hidden_size"], "mlp_ratio": 1}
    if family == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    if family.startswith("qwen3"):
        tower |= {"num_position_embeddings": 16}
    if family.startswith("qwen3_vl"):
        tower |= {"deepstack_visual_indexes": [0]}
    if family.startswith("qwen3_5"):
        text |= FAMILIES["qwen3_5_text"]
    if family.endswith("moe"):
        text |= FAMILIES["qwen3_moe"]
    if family == "qwen3_5_moe":
        text["shared_expert_intermediate_size"] = 16
    return AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_id=IMAGE, **options
    )


def save_vision_model(folder, family="qwen3_vl", **changes):
    torch.manual_seed(0)
    slow_decay(AutoModelForImageTextToText.from_config(make_config(family, **changes))).save_pretrained(
        folder
    )
    make_processor(family).save_pretrained(folder)
    return folder


def prompt_of(image_processor, *parts):
    """Return the ids and the placed images of some ASCII texts and PIL images, one after another."""
    ids, images = [], []
    for part in parts:
        if isinstance(part, str):
            ids += make_tokenizer().encode(part, add_special_tokens=False)
        else:
            expansion = image_processor.expansion(*part.size)
            images.append(PlacedImage(Image.of(part), len(ids), len(expansion), IMAGE))
            ids += expansion
    return ids, tuple(images)


def own_logprobs(model, processor, prompt, images, sampled):
    """The oracle: transformers' processor, and the model's own forward pass on one row."""
    text = processor.tokenizer.decode(collapsed(TokenArray.of(prompt), images).tolist())
    pictures = [placed.image.pil() for placed in images] or None
    inputs = processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")
    assert inputs["input_ids"].tolist() == [list(prompt)]
    del inputs["attention_mask"]

    # The reply follows from the cache, as in `generate`, so that a sampled placeholder is plain text.
    model.base_model.rope_deltas = None
    if IMAGE in sampled:
        output = model(**inputs, use_cache=True)
        logits = torch.cat([output.logits, model(torch.tensor([sampled]), cache=output.cache).logits], 1)
    else:
        inputs["input_ids"] = torch.tensor([[*prompt, *sampled]])
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
        logits = model(**inputs, use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(sampled)), sampled]
