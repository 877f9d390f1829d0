"""Where a run keeps its images: each once, as the file that it was given, under the hash of its bytes.

A stored message has the URL `rlvr-image:HASH`, and the file is `episodes/images/HA/HASH.png`, or `.jpeg`.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from rlvr.image_files import FORMATS, format_of
from rlvr.images import URL_SCHEME, Image
from rlvr.utils.files import write_bytes

FOLDER = "episodes/images"
SUBFOLDER_CHARACTERS = 2
"""Cluster file systems are slow with a million files in one folder."""


def store_images(run: Path, images: Iterable[Image]) -> None:
    """Write those images to a run directory that it does not have yet."""
    for image in dict.fromkeys(images):
        if stored_path(run, image.url):
            continue
        data = image.read_bytes()
        path = _path(run, image.hash, format_of(data))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, data, durable=False)  # A step may have thousands, and each sync takes long.


def stored_path(run: Path, url: object) -> Path | None:
    """Return the file that a stored message's URL stands for, or None if the run does not have it."""
    found = re.fullmatch(rf"{URL_SCHEME}([0-9a-f]+)", str(url))
    if not found:
        return None
    paths = (_path(run, found[1], format_) for format_ in FORMATS)
    return next((path for path in paths if path.is_file()), None)


def _path(run: Path, hash_: str, format_: str) -> Path:
    """Return the place of an image's file."""
    return run / FOLDER / hash_[:SUBFOLDER_CHARACTERS] / f"{hash_}.{format_.lower()}"
