import pytest
from transformers import AutoProcessor

from rlvr.errors import RunError
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.models.image_processor import load_image_processor
from tests.tiny_vision import IMAGE, picture


def processor_of(folder, **settings):
    return load_image_processor(fetch_model(ModelConfig(name=str(folder), **settings)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3_vl", {}),
        ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 256}}),
    ],
)
def test_expanding_each_placeholder_gives_the_processors_own_prompt(tiny_vision, family, options):
    ours = processor_of(tiny_vision(family), processor_args=options)
    theirs = AutoProcessor.from_pretrained(tiny_vision(family))
    pictures = [picture(0, 40, 16), picture(1, 30, 33)]
    content = [{"type": "image"}, {"type": "text", "text": "\nand"}, {"type": "image"}]
    text = theirs.apply_chat_template([{"role": "user", "content": content}])

    expansions = iter([ours.expansion(*each.size) for each in pictures])
    expanded = []
    for token in theirs.tokenizer.encode(text, add_special_tokens=False):
        expanded += next(expansions) if token == ours.placeholder_id else [token]

    for size in [(3, 90), (17, 33), (33, 17), (16, 31), (64, 65), (200, 99), (200, 101), (200, 104), (5, 5)]:
        assert ours.most_tokens(*size) == len(ours.expansion(*size)), size
    assert ours.placeholder_id == IMAGE
    assert [expanded] == theirs(text=text, images=pictures, add_special_tokens=False, **options)["input_ids"]


def test_a_model_with_a_text_part_sees_images_only_if_asked(tiny, tiny_vision):
    assert processor_of(tiny()) is None
    assert processor_of(tiny_vision("qwen3_5")) is None
    assert processor_of(tiny_vision("qwen3_5"), images=True).expansion(24, 16) == (IMAGE,) * 6

    with pytest.raises(RunError, match=r"model\.images: a llama model cannot be given images"):
        processor_of(tiny(), images=True)
    with pytest.raises(RunError, match=r"has no effect.*Set model\.images=true"):
        processor_of(tiny_vision("qwen3_5"), processor_args={"max_pixels": 64})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do_splitting": False}, "no option do_splitting.*do_image_splitting"),
        ({"size": "big"}, "fails with"),
    ],
)
def test_bad_options_are_refused(tiny_vision, options, message):
    with pytest.raises(RunError, match=f"model.processor_args: .*{message}"):
        processor_of(tiny_vision("idefics3"), processor_args=options)
