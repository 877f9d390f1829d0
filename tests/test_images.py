"""Images as people really save them, and what holding or pickling one costs."""

import base64
import copy
import gc
import io
import json
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest

from rlvr import Image, Task, image_files, images
from rlvr.errors import RunError

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def halves(left=RED, right=BLUE, mode="RGB"):
    image = PIL.Image.new(mode, (32, 16), left)
    image.paste(right, (16, 0, 32, 16))
    return image


def saved(image, format_="PNG", **options):
    file = io.BytesIO()
    image.save(file, format_, **options)
    return file.getvalue()


def turned(format_):
    """As a phone that is held upright saves it."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return saved(halves().rotate(90, expand=True), format_, exif=exif, quality=100)


def turned_in_text(key, text):
    """As photo editors and ImageMagick save a PNG."""
    chunks = PIL.PngImagePlugin.PngInfo()
    chunks.add_itxt(key, text, zip=True)
    return saved(halves().rotate(90, expand=True), pnginfo=chunks)


def with_clear_colour():
    image = halves(0, 1, "P")
    image.putpalette([*RED, 0, 0, 0])
    return saved(image, transparency=1)


def is_red_on_the_left(prompts, completions, image, **_):
    """A TRL reward. Its process imports this module, which is quick."""
    assert prompts[0][0]["content"][0] == {"type": "image"}
    return [float(image[0].getpixel((0, 0)) == RED)]


def grey(left, right, dtype):
    return PIL.Image.fromarray(np.repeat(np.array([[left, right]] * 16, dtype), 16, axis=1))


ODD_EXIF = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)
"""It says that the photo is turned, and has its resolution as a text."""

FILES = {
    "plain": (saved(halves()), RED, BLUE),
    **{f"turned {name}": (turned(name), RED, BLUE) for name in ("JPEG", "PNG", "WEBP")},
    "turned TIFF": (saved(halves().rotate(90, expand=True), "TIFF", tiffinfo={274: 6}), RED, BLUE),
    "odd EXIF": (saved(halves().rotate(90, expand=True), "JPEG", exif=ODD_EXIF, quality=100), RED, BLUE),
    "XMP": (turned_in_text("XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>"), RED, BLUE),
    "EXIF as text": (turned_in_text("Raw profile type exif", f"\nexif\n44\n{ODD_EXIF.hex()}"), RED, BLUE),
    "alpha": (saved(halves((*RED, 255), (0, 0, 0, 0), "RGBA")), RED, WHITE),
    "grey with alpha": (saved(halves((0, 255), (0, 0), "LA")), (0, 0, 0), WHITE),
    "palette": (with_clear_colour(), RED, WHITE),
    "clear colour": (saved(halves(), transparency=BLUE), RED, WHITE),
    "CMYK": (saved(halves().convert("CMYK"), "JPEG", quality=100), RED, BLUE),
    "16 bits": (saved(grey(64 * 257, 65535, np.uint16)), (64, 64, 64), WHITE),
    "floats": (saved(grey(0.25, 1, np.float32), "TIFF"), (64, 64, 64), WHITE),
    "1 bit": (saved(halves(0, 1, "1")), (0, 0, 0), WHITE),
    "animation": (saved(halves(), "GIF", save_all=True, append_images=[halves(BLUE, RED)]), RED, BLUE),
}


@pytest.mark.parametrize("name", FILES)
def test_the_trainer_and_a_server_both_see_what_a_viewer_shows(name):
    data, left, right = FILES[name]
    image = Image.of(data)
    pixels = np.asarray(image.pil())
    assert (image.height, image.width, 3) == pixels.shape == (16, 32, 3)
    assert pixels[8, [2, 29]].astype(int) == pytest.approx(np.array([left, right]), abs=6)

    sent = PIL.Image.open(io.BytesIO(base64.b64decode(image.data_url().partition(",")[2])))
    assert np.array_equal(sent, pixels) and not sent.getexif() and not sent.has_transparency_data


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs", "starts with b'version https"),
        (saved(halves())[:-30], "is broken"),
        (saved(PIL.Image.effect_noise((99, 99), 50), "JPEG")[:-900], "is broken"),
        ("data:image/png,abc", "data URL is broken"),
        ("https://example.org/a.png", "is not fetched"),
        ("nowhere.png", "nowhere.png does not exist"),
        (".", "is no file"),
        ("rlvr-image:00", "No image in use"),
        (3, "type int is no image"),
        (np.zeros((3, 8, 8), np.float64), "pixels cannot be read"),
    ],
)
def test_what_is_no_whole_image_is_refused(value, expected):
    with pytest.raises(RunError, match=expected):
        Image.of(value)


def test_one_file_is_one_object_however_it_is_given(tmp_path):
    data = saved(halves())
    (tmp_path / "a.png").write_bytes(data)
    image = Image.of(data)
    unpadded = "data:image/png;base64," + base64.b64encode(data).decode().rstrip("=")
    for value in (tmp_path / "a.png", str(tmp_path / "a.png"), unpadded, image.url, str(image.url)):
        assert Image.of(value) is image
    assert Image.of(np.asarray(halves())) is Image.of(halves())


def test_a_file_that_is_written_again_changes_no_earlier_image(tmp_path):
    path = tmp_path / "screen.png"
    halves(WHITE, RED).save(path)
    copied = Image.of(path)
    halves(BLUE, WHITE).save(path)
    in_place = images.image_at(path)
    halves().save(path)
    assert copied.pil().getpixel((0, 0)) == WHITE
    with pytest.raises(RunError, match="has changed"):
        in_place.pil()


def test_a_pickle_holds_each_image_once_and_outlives_it():
    noise = PIL.Image.effect_noise((200, 200), 80)
    tasks = [Task([noise, f"Question {number}"]) for number in range(20)]
    size = len(tasks[0].images[0].read_bytes())
    pickled = pickle.dumps(tasks)
    assert size < len(pickled) < 1.2 * size and len(json.dumps(tasks[0].messages)) < 200
    assert copy.deepcopy(tasks[0]).images == tasks[0].images

    hash_ = tasks[0].images[0].hash
    del tasks
    gc.collect()
    assert hash_ not in images._in_use
    assert pickle.loads(pickled)[3].images[0].pil() == noise.convert("RGB")


def test_a_tasks_id_tells_its_images_apart():
    task = Task([halves(), "Which?"])
    typed = [{"type": "image", "image": halves()}, {"type": "text", "text": "Which?"}]
    assert Task([{"role": "user", "content": typed}]) == task == Task(task.messages)
    assert task.id == Task([halves(), "Which? "]).id != Task([halves(BLUE, RED), "Which?"]).id


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = saved(PIL.Image.effect_noise((5, 3), 80).convert("RGB"), exif=exif)
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    assert np.array_equal(Image.of(data).pil(), expected)


def test_the_requests_of_a_group_convert_their_image_once(monkeypatch):
    image = Image.of(saved(PIL.Image.effect_noise((300, 300), 80)))
    converted = []
    plain = image_files.plain
    monkeypatch.setattr(image_files, "plain", lambda data: converted.append(data) or plain(data))
    first = image.data_url()
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(Image.data_url, [image] * 8)) == {first}
    assert len(converted) == 1
