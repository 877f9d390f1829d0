"""Every layout in which data sets have images gives the same task, and a bad row is named."""

import base64
import json
import tracemalloc

import datasets
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from rlvr import Image, Task
from rlvr.content import pieces_of
from rlvr.data.sources import read_part
from rlvr.data.tasks import Tasks
from rlvr.errors import RunError
from tests.data.test_preferences import assistant, user
from tests.data.test_prompts import ANSWERS, system, turn
from tests.test_images import BLUE, RED, halves, saved

FIRST, SECOND = saved(halves()), saved(halves(BLUE, RED))
BASE64 = base64.b64encode(FIRST).decode()
SLOT = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def shown(messages):
    """Return each message's pieces, with an image as its file."""
    return [
        [piece if isinstance(piece, str) else piece.read_bytes() for piece in pieces_of(message["content"])]
        for message in messages
    ]


@pytest.fixture
def read(tmp_path):
    """The images lie beside the data, and the launch is from elsewhere."""
    (tmp_path / "pics").mkdir()
    (tmp_path / "pics/a.png").write_bytes(FIRST)
    (tmp_path / "pics/b 2.PNG").write_bytes(SECOND)
    (tmp_path / "pics/cut.png").write_bytes(FIRST[:-30])

    def read(*rows, form="tasks", max_pixels=1000, **source):
        file = tmp_path / "rows"
        file.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        return list(
            read_part("data.train", {"file": str(file), **source}, form=form, max_pixels=max_pixels).tasks
        )

    return read


@pytest.mark.parametrize("form", ANSWERS)
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "image": "pics/a.png"},
        {"question": "Q", " Image Path": " pics\\a.png "},
        {"question": "Q", "image": BASE64},
        {"question": "Q", "image": {"bytes": BASE64, "path": "gone.png"}},
        {"question": "<image>Q", "images": [f"data:image/png;base64,{BASE64}"]},
        {"prompt": [user("<image>Q")], "images": [{"path": "pics/a.png"}]},  # verl
        {"prompt": [user("Q")], "images": "['pics/a.png']"},
        {"prompt": [user([SLOT, text("Q")])], "image": "pics/a.png"},  # TRL
        {"prompt": json.dumps([user([SLOT | {"text": None}, text("Q")])]), "images": ["pics/a.png"]},
        {"prompt": [user([SLOT | {"image": "pics/a.png"}, text("Q")])]},  # Qwen
        {"prompt": [user([SLOT | {"path": "pics/a.png"}, text("Q")])], "images": ["pics/a.png"]},
        {"prompt": [user([{"type": "image_url", "image_url": {"url": "pics/a.png"}}, text("Q")])]},
        {"prompt": [user([SLOT | {"source": {"type": "base64", "data": BASE64}}, text("Q")])]},
        {"prompt": [user("Q") | {"images": [BASE64]}]},  # Ollama
    ],
)
def test_every_layout_gives_the_same_task(read, warnings_log, form, row):
    (task,) = read(row | ANSWERS[form], form=form)
    assert shown(task.messages) == [[FIRST, "Q"]] and not warnings_log()
    if form != "tasks":
        assert shown(task.reference[0]["messages"]) == [[FIRST, "Q"], ["c"]]


def test_a_name_may_start_with_a_tilde(read, tmp_path):
    (tmp_path / "~draft.png").write_bytes(FIRST)
    [task] = read({"question": "Q", "image": "~draft.png", "answer": "A"})
    assert shown(task.messages) == [[FIRST, "Q"]]


def test_images_go_where_their_markers_are(read, warnings_log):
    both = ["pics/a.png", "pics/b 2.PNG"]
    numbered = {
        "question": "<image 2> or <image 1>?",
        "image_2": both[1],
        "image_1": both[0],
        "image_3": None,
    }
    tasks = read(
        {
            "prompt": [system("Read <image> tags."), user("Is <image> like <image>?")],
            "images": both,
            "answer": 1,
        },
        numbered | {"answer": 1},
        {"prompt": [user([text("An <image> tag: "), SLOT])], "image": both[0], "answer": 1},
        {"question": "No picture.", "images": [], "answer": 1},
    )
    assert [shown(task.messages) for task in tasks] == [
        [["Read <image> tags."], ["Is ", FIRST, " like ", SECOND, "?"]],
        [[SECOND, " or ", FIRST, "?"]],
        [["An <image> tag: ", FIRST]],
        [["No picture."]],
    ]
    assert tasks[0].metadata["images"] == both
    assert "1 row(s) have no image" in warnings_log() and "line 4" in warnings_log()

    turns = [
        turn("human", "<image>\nQ"),
        turn("gpt", "An <image>."),
        turn("human", "<image>"),
        turn("gpt", "B"),
    ]
    (talk,) = read({"conversations": turns, "images": both}, form="demonstrations")
    assert shown(talk.reference[0]["messages"]) == [[FIRST, "\nQ"], ["An <image>."], [SECOND], ["B"]]

    sides = {name: [user([SLOT, text("Q")]), assistant(name)] for name in ("chosen", "rejected")}
    (pair,) = read(sides | {"images": both[:1]}, form="pairs")
    assert [shown(side["messages"])[0] for side in pair.reference] == [[FIRST, "Q"]] * 2


def test_a_table_may_name_its_images_in_any_column(read, warnings_log):
    table = ("question,answer,file_name", "Q,1,pics/a.png", "Q,2,pics/b 2.PNG")
    first, second = read(*table, columns={"images": "File name"})
    assert shown(second.messages) == [[SECOND, "Q"]] and first.id != second.id and not warnings_log()
    read(*table[:2])
    assert "not shown the images in `file_name`" in warnings_log()


def test_an_iterator_keeps_the_images_of_its_tasks():
    tasks = iter(Tasks([Task([halves().resize((5, 7)), "Q"])]))
    assert next(tasks).images[0].height == 7


def test_images_can_be_left_out(read):
    row = {"prompt": [user([SLOT, text("Q")])], "image": "gone.png", "answer": 1}
    assert read(row, columns={"images": None})[0].messages == [user("Q")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"image": "pics/gone.png"}, "pics/gone.png does not exist"),
        ({"image": "pics/cut.png"}, "pics/cut.png is broken"),
        ({"image": "https://example.org/a"}, "is not fetched"),
        ({"image": {"name": "a"}}, "neither `bytes` nor a `path`"),
        ({"image": base64.b64encode(saved(halves().resize((40, 40)))).decode()}, "40x40 has more pixels"),
        ({"image": "pics/a.png", "figure": "pics/a.png"}, "image, figure all hold images"),
        ({"question": "<image><image>", "image": "pics/a.png"}, r"1 image\(s\), and its 2 markers"),
        ({"question": "<image>", "images": ["pics/a.png"] * 2}, r"2 image\(s\), and its 1 markers"),
        ({"question": "<image>Q"}, "has the marker <image>, and no image"),
        ({"prompt": [user([SLOT, text("Q")])]}, r"0 image\(s\), and its 1 image parts"),
        (
            {"prompt": [system([SLOT]), user("Q")], "image": "pics/a.png"},
            "message of the system has an image",
        ),
    ],
)
def test_a_bad_row_is_named(read, row, expected):
    good = {"question": "Q", "answer": 1, "image": "pics/a.png"}
    with pytest.raises(RunError, match=f"rows, line 2: .*{expected}") as error:
        read(good, {"question": "Q", "answer": 1} | row, good)
    assert len(str(error.value)) < 400


def test_a_marker_in_data_without_images_stays_text(read, warnings_log):
    assert read({"question": "What is SVG's <image>?", "answer": 1})[0].prompt == "What is SVG's <image>?"
    assert "It stays text" in warnings_log()


@pytest.mark.parametrize("kind", ["file", "hub"])
def test_image_columns_are_read_without_being_decoded(tmp_path, monkeypatch, kind):
    features = {"problem": datasets.Value("string"), "answer": datasets.Value("string")}
    features |= {"images": datasets.List(datasets.Image()), "mask": datasets.Image()}
    row = {"problem": "<image>Q", "answer": "1", "images": [{"bytes": FIRST}], "mask": {"bytes": SECOND}}
    datasets.Dataset.from_list([row], datasets.Features(features)).to_parquet(tmp_path / "train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(PIL.Image.Image, "load", None)

    (task,) = read_part(
        "data.train", {kind: str(tmp_path / ("train.parquet" if kind == "file" else ""))}
    ).tasks
    assert shown(task.messages) == [[FIRST, "Q"]] and task.metadata["mask"] is Image.of(SECOND)


def test_a_data_sets_images_stay_out_of_memory(tmp_path):
    noise = saved(PIL.Image.effect_noise((400, 400), 80))
    rows = [{"question": "Q", "answer": 1, "image": {"bytes": noise + bytes(n)}} for n in range(100)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows")
    tracemalloc.start()
    tasks = read_part("data.train", {"file": str(tmp_path / "rows")}).tasks
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 10 * len(noise) and len(set(tasks.ids)) == 100
    assert tasks[7].images[0].read_bytes() == noise + bytes(7)


def drawn(path):
    yield Task([halves(), "Q"], "c")
    yield Task([user([SLOT | {"image": path}, text("R")])], "c")


@pytest.mark.parametrize("form", ["tasks", "demonstrations"])
def test_a_function_may_draw_its_tasks(tmp_path, form):
    source = {"_target_": "tests.data.test_images.drawn", "path": str(tmp_path / "a.png")}
    with pytest.raises(RunError, match=r"drawn, task 2: the image .* does not exist"):
        read_part("data.train", source, form=form)
    (tmp_path / "a.png").write_bytes(SECOND)
    first, second = read_part("data.train", source, form=form).tasks
    assert first.images[0].pil() == halves() and shown(second.messages) == [[SECOND, "R"]]


@pytest.mark.parametrize(
    ("cells", "columns", "expected"),
    [
        ({"image": "0007"}, {}, "not shown the images in `image`"),
        ({"photo": FIRST}, {}, "not shown the images in `photo`"),
        ({"photo": {"path": "a.png"}}, {}, "not shown the images in `photo`"),
        ({"screen": f"data:image/png;base64,{BASE64}"}, {}, "not shown the images in `screen`"),
        ({"extra": {"photo": "a.png"}}, {"images": "extra.photo"}, "no row has an image in `extra.photo`"),
        ({"image": "python:3.11", "attachment": {"bytes": b"%PDF-1.4", "path": "a.pdf"}}, {}, ""),
    ],
)
def test_only_images_that_are_not_shown_get_a_warning(tmp_path, warnings_log, cells, columns, expected):
    (tmp_path / "0007").write_bytes(FIRST)
    row = {"question": "Q", "answer": 1} | cells
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows")
    (task,) = read_part("data.train", {"file": str(tmp_path / "rows"), "columns": columns}).tasks
    assert task.prompt == "Q" and task.metadata.items() >= cells.items()
    assert expected in warnings_log() if expected else not warnings_log()


def test_a_file_that_is_named_by_its_hash_is_no_base64(read, tmp_path):
    name = "pics/" + "0f" * 32
    (tmp_path / name).write_bytes(FIRST)
    (task,) = read({"question": "Q", "answer": 1, "image": name})
    assert shown(task.messages) == [[FIRST, "Q"]]


def from_pandas():
    yield Task(np.array([system("S"), user("Q")]), "c")


def test_an_array_of_messages_is_no_image():
    (task,) = read_part("data.train", {"_target_": "tests.data.test_images.from_pandas"}).tasks
    assert task.id == Task([system("S"), user("Q")]).id
