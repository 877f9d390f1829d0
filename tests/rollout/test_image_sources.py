"""What a policy writes for an image's place is refused as a bad request, and never stops the run."""

import asyncio

import pytest

from rlvr.image_files import ImageError
from rlvr.rollout import request_images
from rlvr.rollout.request_images import ImageSources
from tests.test_images import halves


@pytest.mark.parametrize(
    "url",
    [
        "file://[path to the image]/a.png",
        "{folder}/loop",
        "{folder}/a\0.png",
        "http://xn--a-/out/a.png",
        "http://127.0.0.1:1/private/..%2Fout/a.png",
    ],
)
def test_an_odd_place_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.setattr(request_images.aiohttp, "request", None)
    (tmp_path / "loop").symlink_to("loop")
    sources = ImageSources([str(tmp_path), "http://127.0.0.1:1/out"], max_pixels=100)
    with pytest.raises(ImageError):
        asyncio.run(sources.load(url.format(folder=tmp_path)))


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_file_is_read_only_in_an_allowed_folder(tmp_path, scheme):
    halves().save(tmp_path / "a.png")
    url = f"{scheme}{tmp_path}/a.png"
    assert asyncio.run(ImageSources([str(tmp_path)], max_pixels=1000).load(url)).width == 32
    for allowed in ([], [str(tmp_path / "other")]):
        with pytest.raises(ImageError, match="does not read"):
            asyncio.run(ImageSources(allowed, max_pixels=1000).load(url))
