import json
import shutil

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from rlvr import Episode, Task
from rlvr.launch import launch
from templates.rl.rlvr.vision.reward import right_color
from templates.rl.rlvr.vision.tasks import COLORS, colored_shapes
from tests.launching import arguments, assert_same_run, metrics, train
from tests.tiny_vision import picture

VISION = "templates.rl.rlvr.vision"


@pytest.mark.parametrize(
    ("response", "outcome", "reward", "is_answer"),
    [
        (" Red.", "finished", 1, 1),
        ("The shape is red, all red", "finished", 1, 1),
        ("Blue.", "finished", 0, 1),
        ("Pink.", "finished", 0, 1),
        ("Red or blue.", "finished", 0, 0),
        ("It is colored.", "finished", 0, 0),
        ("Red", "truncated", 0, 0),
    ],
)
def test_reward(response, outcome, reward, is_answer):
    score = right_color(Task("?", "red"), Episode(response=response, outcome=outcome))
    assert (score.reward, score.parts) == (reward, {"names_one_color": is_answer})


@pytest.mark.parametrize(("shuffled", "least", "most"), [(False, 1, 1), (True, 0.05, 0.3)])
def test_only_the_picture_tells_the_answer(shuffled, least, most):
    def nearest_color(task):
        (image,) = task.images
        (shade,) = [color for _, color in image.pil().getcolors() if color != (255, 255, 255)]
        return min(COLORS, key=lambda name: sum(abs(a - b) for a, b in zip(COLORS[name], shade, strict=True)))

    tasks = list(colored_shapes(120, shuffled=shuffled))
    assert len({task.id for task in tasks}) == 120
    assert least <= sum(nearest_color(task) == task.reference for task in tasks) / 120 <= most


def test_a_run_resumes_to_the_bit_and_its_checkpoint_and_export_can_be_used(tiny_vision, tmp_path):
    settings = ["model.processor_args={size:{shortest_edge:64,longest_edge:1024}}", "data.train.count=24"]
    settings += ["checkpoint.keep_last=2"]
    whole = train(tiny_vision(), tmp_path / "whole", *settings, template=VISION)
    assert max(line.get("logprob_gap", 0) for line in metrics(whole)) < 1e-5

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / "final")
    shutil.rmtree(resumed / "checkpoints/step-000004")
    assert_same_run(train(tiny_vision(), resumed, *settings, template=VISION), whole)

    assert AutoProcessor.from_pretrained(whole / "final").chat_template
    assert AutoModelForImageTextToText.from_pretrained(whole / "final").model.visual
    checkpoint = whole / "checkpoints/step-000004"
    assert launch(VISION, arguments(checkpoint, tmp_path / "eval", *settings, "eval.only=true")) == 0
    assert metrics(tmp_path / "eval")[-1]["eval_reward"] == metrics(whole)[-1]["eval_reward"]


def test_a_model_with_a_text_part_trains_as_that_alone_unless_asked(tiny_vision, tmp_path):
    run = train(tiny_vision("qwen3_5"), tmp_path, "train.steps=1")
    assert json.loads((run / "final/config.json").read_text())["model_type"] == "qwen3_5_text"


def test_sft_on_pictures_lowers_the_loss(tiny_vision, tmp_path):
    rows = []
    for number in range(8):
        picture(number).save(tmp_path / f"{number}.png")
        messages = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "Noise."}]
        rows.append(json.dumps({"messages": messages, "images": [f"{number}.png"]}))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))

    settings = [
        f"model.name={tiny_vision('idefics3')}",
        f"data.train={tmp_path / 'rows.jsonl'}",
        "device=cpu",
    ]
    settings += ["train.steps=3", "train.batch_size=2", "train.lr=1e-2", "train.freeze_vision=false"]
    assert launch("templates.sft", [*settings, "data.holdout=0.25", f"run.dir={tmp_path / 'run'}"]) == 0

    first, *_, last = [line["eval_loss"] for line in metrics(tmp_path / "run") if "eval_loss" in line]
    assert last < first - 0.1
    folders = (tiny_vision("idefics3"), tmp_path / "run/final")
    before, after = [AutoModelForImageTextToText.from_pretrained(each).model.connector for each in folders]
    assert not next(before.parameters()).equal(next(after.parameters()))
