"""The commands, on a file of rows with images."""

import json
import re

import pytest

from rlvr import Image
from rlvr.cli.main import main
from rlvr.data.sources import read_part
from tests.rewards.servers import serving
from tests.rewards.test_judge import reply
from tests.runtime.test_standalone_eval import SMALL, evaluate
from tests.tiny_vision import picture


@pytest.fixture
def rows(tmp_path):
    picture(0).save(tmp_path / "a.jpg")
    row = {"question": "What?", "image": "a.jpg", "answer": "1", "response": "1"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    return tmp_path / "rows.jsonl"


def test_try_shows_the_image_and_refuses_a_model_of_text(rows, tiny, tiny_vision, capsys):
    options = [*SMALL, f"data.train={rows}", "data.holdout=0"]
    assert main(["try", "grpo", f"model.name={tiny_vision()}", *options]) == 0
    shown = capsys.readouterr().out
    assert "of 24x16, 6 tokens]<|vision_end|>What?" in shown
    assert Image.of(re.findall(r" is in (\S+)", shown)[-1]).pil() == Image.of(rows.with_name("a.jpg")).pil()

    assert main(["try", "grpo", f"model.name={tiny()}", *options]) == 1
    assert "rows.jsonl, line 1: the row has an image, but a llama model" in capsys.readouterr().err


def test_another_server_gets_the_pixels_and_kept_tasks_can_be_read_anywhere(rows, tmp_path):
    requests = []
    with serving(lambda path, body, headers: requests.append(body) or reply("1")) as url:
        options = [f"data.train={rows}", "data.holdout=0", "eval.split=train", "eval.keep=[0,1]"]
        run = evaluate("m", tmp_path / "run", f"eval.url={url}/v1", *options)
    image = Image.of(rows.with_name("a.jpg"))
    assert requests[-1]["messages"][-1]["content"][0]["image_url"]["url"] == image.data_url()

    moved = (run / "kept.jsonl").rename(tmp_path / "kept.jsonl")
    (task,) = read_part("data.train", {"file": str(moved)}).tasks
    assert task.images == [image] and str(run / "episodes/images") in moved.read_text()


def count_images(task, episode):
    return len(task.images)


def test_score_gives_a_reward_the_images_or_says_that_it_cannot(rows, capsys):
    command = ["score", str(rows), "--reward", f"{__name__}.count_images", "grading.isolate=false"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == 1

    rows.with_name("a.jpg").unlink()
    assert main(command) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["reward"] == 0 and "graded without their images" in output.err
