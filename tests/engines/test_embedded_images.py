"""The embedded engine with images, against plain transformers with its own processor."""

import asyncio

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from rlvr.engines import embedded
from rlvr.engines.base import Request, Route
from rlvr.engines.config import EmbeddedConfig
from rlvr.engines.decoders import CachedDecoder, PlainDecoder
from rlvr.engines.shared_decoder import SharedDecoder
from rlvr.models.image_processor import ImageProcessor
from rlvr.models.loading import tower_modules
from rlvr.models.vision_families import Vision
from tests.tiny import CPU
from tests.tiny_vision import own_logprobs, picture, prompt_of

FIRST, TWIN, TALL = picture(0), picture(1), picture(2, 16, 40)


def with_engine(folder, work):
    async def main():
        engine = embedded.EmbeddedEngine(folder, CPU, EmbeddedConfig(), Vision())
        try:
            await engine.load(folder, 0)
            encodings = []
            encoder = next(iter(tower_modules(engine._model).values()))
            encoder.register_forward_hook(lambda *_: encodings.append(1))
            await work(engine, encodings)
        finally:
            await engine.close()

    asyncio.run(main())


@torch.no_grad()
def assert_sampled_from(model, folder, requests, completions):
    processor = AutoProcessor.from_pretrained(folder)
    for request, completion in zip(requests, completions, strict=True):
        expected = own_logprobs(model, processor, request.prompt_ids, request.images, completion.ids)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "decoder"),
    [
        ("idefics3", SharedDecoder),
        ("qwen2_5_vl", SharedDecoder),
        ("qwen3_vl", SharedDecoder),
        ("qwen3_5", CachedDecoder),
        ("qwen3_vl", PlainDecoder),
    ],
)
def test_three_turns_whose_prompts_differ_only_in_their_images(tiny_vision, monkeypatch, family, decoder):
    folder = tiny_vision(family)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    processor = ImageProcessor(folder, Vision())
    if decoder is PlainDecoder:
        monkeypatch.setattr(embedded, "choose_decoder", lambda _: PlainDecoder)

    async def work(engine, encodings):
        assert engine._decoder_class is decoder
        conversations = [["Look ", image, " what?"] for image in (FIRST, FIRST, TWIN, "no image")]
        routes = [Route() for _ in conversations]
        for more in ([TALL, "?"], [" and ", FIRST, "?"], []):
            requests = []
            for parts, route in zip(conversations, routes, strict=True):
                ids, images = prompt_of(processor, *parts)
                requests.append(Request(ids, 3, 1.0, 0, frozenset(), route, images=images))
            completions = await asyncio.gather(*map(engine.generate, requests))
            assert_sampled_from(model, folder, requests, completions)
            conversations = [[*parts, "The same reply", *more] for parts in conversations]

        assert len(encodings) == 3
        assert decoder is PlainDecoder or engine._prefix_cache.size

    with_engine(folder, work)


def test_features_are_kept_only_while_the_tower_is_unchanged(tiny_vision):
    folder = tiny_vision()
    model = AutoModelForImageTextToText.from_pretrained(folder)
    ids, images = prompt_of(ImageProcessor(folder, Vision()), FIRST, "?")
    request = Request(ids, 3, 1.0, 0, frozenset(), images=images)

    async def work(engine, encodings):
        await engine.generate(request)
        for part, expected_encodings in (("language_model", 1), ("visual", 2)):
            weights = {name: each.data.mul_(1.1) for name, each in model.named_parameters() if part in name}
            await engine.copy(weights, 1)
            assert_sampled_from(model, folder, [request], [await engine.generate(request)])
            assert len(encodings) == expected_encodings

    with_engine(folder, work)
