"""A run stores each image once, and shows it wherever its episodes are shown or read again."""

import base64
import hashlib
import json
import shutil
from dataclasses import replace

import pytest
from langfuse import LangfuseOtelSpanAttributes as Key
from langfuse.media import LangfuseMedia

from rlvr import Call, Episode, Group, Image, Score, Task
from rlvr.content import images_in, url_of
from rlvr.data.sources import read_part
from rlvr.images import PlacedImage
from tests.test_images import BLUE, RED, halves, turned
from tests.tracking.recorded import new_run, upload
from tests.tracking.test_report import opened  # noqa: F401 - a fixture

PHOTO = Image.of(turned("JPEG"))
FRAME = Image.of(halves(BLUE, RED).resize((900, 300)))


@pytest.fixture
def run(tmp_path):
    """Two steps and an evaluation of one task with a photo, to which an environment adds a frame."""
    task = Task([PHOTO, "Which?"], "red")
    reply = {"role": "assistant", "content": "red"}
    first = Call(
        task.messages, "red", [1], [2], [0.0], [0], False, reply, images=(PlacedImage(PHOTO, 0, 1, 1),)
    )
    second = replace(
        first,
        messages=[*task.messages, reply, *Task([FRAME]).messages],
        prompt_ids=[1, 2, 1],
        images=(*first.images, PlacedImage(FRAME, 2, 1, 1)),
    )
    group = Group(task, [Episode([first, second], "red", score=Score(1.0, True))] * 2)

    records = new_run(tmp_path / "run")
    for kind, step in [("train", 1), ("train", 2), ("eval", 2)]:
        records.add_groups(kind, step, [group])
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text() + "train: {steps: 2}\n")
    return tmp_path / "run"


def test_a_run_has_each_file_once_and_can_be_learned_from(run):
    files = {path.name: path.read_bytes() for path in (run / "episodes/images").glob("*/*")}
    assert files == {f"{PHOTO.hash}.jpeg": PHOTO.read_bytes(), f"{FRAME.hash}.png": FRAME.read_bytes()}

    for source in (run, run / "episodes/train.jsonl.gz"):
        task = read_part("data.train", {"file": str(source)}, form="demonstrations").tasks[0]
        assert [images_in(talk["messages"]) for talk in task.reference] == [[PHOTO], [PHOTO, FRAME]]


@pytest.mark.browser
def test_the_report_shows_images_without_any_other_file(run, opened, tmp_path):  # noqa: F811
    page = opened(run)
    assert (tmp_path / "page.html").read_text().count("data:image/webp") == 4  # For training and evaluation.
    for group in page.locator("#groups details").all():
        group.locator("summary").click()
        group.locator("img").nth(1).wait_for()
    page.wait_for_load_state()
    sizes = page.locator("img").evaluate_all("all => all.map(i => [i.naturalWidth, i.naturalHeight])")
    assert sizes == [[32, 16], [448, 149]] * 2

    shutil.rmtree(run / "episodes/images")
    page = opened(run)
    page.locator("#groups summary").first.click()
    page.get_by_text("is not on this page").first.wait_for()


def test_langfuse_gets_each_file_once(run, langfuse):
    assert upload(run) == 0
    project = langfuse.project
    assert langfuse.requests["put_file"] == 2

    generation = next(span for span in reversed(project.spans) if span.type == "GENERATION")
    messages = json.loads(generation.values[Key.OBSERVATION_INPUT])
    references = [url_of(messages[index]["content"][0]) for index in (0, 2)]
    for image, reference in zip((PHOTO, FRAME), references, strict=True):
        assert reference == LangfuseMedia(base64_data_uri=image.data_url())._reference_string
        media = project.media[LangfuseMedia.parse_reference_string(reference)["media_id"]]
        assert media["file"] == base64.b64decode(image.data_url().partition(",")[2])
        assert base64.b64encode(hashlib.sha256(media["file"]).digest()).decode() == media["sha256Hash"]
        assert media["owners"] >= {span.trace for span in project.spans}
    (item,) = project.items.values()
    assert url_of(item["input"][0]["content"][0]) == references[0]


def test_a_langfuse_without_a_bucket_still_gets_the_traces(run, langfuse, capsys):
    langfuse.intercept = lambda name, route, _: (403, {}) if name == "post_media" else route()
    assert upload(run) == 0
    assert len(langfuse.project.roots("eval episode")) == 2
    assert "".join(capsys.readouterr()).count("takes no images") == 1
