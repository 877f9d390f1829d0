"""Find the columns of a row that hold images, and load the image that a cell or a message's part names."""

import os
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rlvr.content import is_image_part, is_pixels, source_of
from rlvr.data.columns import column_name, parse_list_cell
from rlvr.data.stored_images import stored_path
from rlvr.image_files import ImageError, is_image
from rlvr.images import URL_SCHEME, Image, image_at
from rlvr.types import Task

LONGEST_PATH = 4096

_IMAGE_COLUMN = re.compile(
    r"(?P<decoded>decoded_)?(image|img|picture|figure)(_?(url|path|file|bytes|base64|(?P<number>\d+)))?s?"
)
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|svg|avif|heic|p[bgp]m)\s*$", re.IGNORECASE)
_URL = re.compile(r"\s*(data:|https?://|file://)", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{64}[A-Za-z0-9+/\r\n]*={0,2}\s*")


def is_plain_text(row: dict[str, Any]) -> bool:
    """Tell at a glance that a row has no image. False only means that it has to be searched."""
    if _has_usual_column(tuple(row)):
        return False
    for cell in row.values():
        for item in cell if isinstance(cell, list) else (cell,):
            if isinstance(item, str):
                is_plain = "image" not in item and ("." not in item[-6:-1] or not names_image_file(item))
            elif isinstance(item, dict) and item is cell:
                is_plain = item.keys().isdisjoint(("bytes", "path", "content", "value"))
            elif isinstance(item, dict):
                is_plain = len(item) == 2 and isinstance(item.get("content") or item.get("value"), str)
            else:
                is_plain = isinstance(item, int | float | None)
            if not is_plain:
                return False
    return True


@lru_cache(maxsize=256)
def _has_usual_column(headers: tuple[str, ...]) -> bool:
    """Tell whether any of a row's columns has a usual name for images."""
    return any(_IMAGE_COLUMN.fullmatch(column_name(header)) for header in headers)


def image_columns(row: dict[str, Any]) -> list[str]:
    """Return the columns with a usual name that hold a row's images, in order.

    Raises:
        ImageError: There are several, and nothing says which is meant.
    """
    found = {}
    for header, value in row.items():
        match = _IMAGE_COLUMN.fullmatch(column_name(header))
        if match and any(map(_may_be_image, items_of(value))):
            found[header] = match
    if len(found) < 2:
        return list(found)

    if all(match["number"] for match in found.values()):  # MMMU
        return sorted(found, key=lambda header: int(found[header]["number"]))
    # Data sets often have the pixels in one column, and the name of the file that they came from in another.
    embedded = [header for header in found if holds_pixels(row[header])]
    if len(embedded) == 1:
        return embedded
    raise ImageError(
        f"The columns {', '.join(found)} all hold images. Name the one to show: columns={{images: NAME}}."
    )


def items_of(cell: Any) -> list[Any]:
    """Return the images of a cell, which has one or a list, without the empty ones."""
    if isinstance(cell, str):
        cell = parse_list_cell(cell.strip())
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if not _is_empty(item)]


def holds_pixels(cell: Any) -> bool:
    """Tell whether a cell has images itself, as the hub's image columns do, and not their names."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(first, dict):
        return isinstance(first.get("bytes"), bytes) and first.keys() <= {"bytes", "path"}
    return is_pixels(first)


def is_image_cell(cell: Any) -> bool:
    """Tell whether a cell holds or names an image, in a column that may as well have a PDF or a sound."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(first, dict) and first.keys() <= {"bytes", "path"}:
        return any(map(is_image_cell, first.values()))
    if isinstance(first, bytes):
        return is_image(first)
    if isinstance(first, str):
        is_one_word = " " not in first[-200:]
        return first.startswith("data:image/") or (is_one_word and names_image_file(first))
    return isinstance(first, Image)


def names_other_file(header: str, cell: Any, folder: Path) -> bool:
    """Tell whether a column with a usual name for images names a file, whatever its extension."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, str) and _has_usual_column((header,)) and _is_file(folder, first)


def names_image_file(cell: Any) -> bool:
    """Tell whether a cell, or the first item of its list, is the name of an image's file."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, str) and bool(_IMAGE_FILE.search(first[-10:])) and "\n" not in first


def load_image(value: Any, folder: Path) -> Image:
    """Return the image that a cell or a part gives. A relative path starts at `folder`."""
    source = source_of(value)
    if source is None:
        raise ImageError(f"The image {str(value)[:60]} has neither `bytes` nor a `path`. Give it one.")
    if isinstance(source, Path):
        source = str(source)
    if not isinstance(source, str) or is_pixels(source):
        return Image.of(source)

    text = source.strip()
    scheme = text[:16].partition(":")[0].lower()
    if scheme == "data":
        return Image.of(text)
    if text.startswith(URL_SCHEME):  # The rows are a run's episodes, and `folder` is the run or `episodes`.
        path = stored_path(folder, text) or stored_path(folder.parent, text)
        return image_at(path) if path else Image.of(text)
    if scheme in ("http", "https"):
        raise ImageError(
            f"The image {text[:100]} is a URL, which is not fetched. Download it, and give its path."
        )
    if scheme == "file":
        text = unquote(urlsplit(text).path)
    elif _BASE64.fullmatch(text) and not _is_file(folder, text):  # A file may be named by its hash.
        return Image.of(f"data:image;base64,{text}")
    text = text.replace("\\", "/")  # Windows writes backslashes.
    return image_at(folder / os.path.expanduser(text))  # noqa: PTH111 - Path's own raises at a name like ~a.png


def with_named_images(task: Task) -> Task:
    """Load the images that the parts of a generated task name by a path or a data URL."""
    messages = list(task.messages)
    for index, message in enumerate(messages):
        content = message.get("content")
        if isinstance(content, list) and any(map(is_image_part, content)):
            pieces = [load_image(part, Path()) if is_image_part(part) else part for part in content]
            messages[index] = message | {"content": pieces}
    return task if messages == list(task.messages) else replace(task, prompt=messages)


def _is_file(folder: Path, text: str) -> bool:
    """Tell whether a text, of any length, is the path of a file."""
    try:
        return len(text) <= LONGEST_PATH and (folder / text).is_file()
    except OSError:
        return False


def _may_be_image(item: Any) -> bool:
    """Tell whether an item is an image, or names one. Other text under `image` may be a container's."""
    if isinstance(item, str):
        return bool(names_image_file(item) or _URL.match(item) or _BASE64.fullmatch(item))
    return isinstance(item, dict) or is_pixels(item)


def _is_empty(item: Any) -> bool:
    """Tell whether an item stands for no image."""
    if isinstance(item, str | dict | bytes):
        return not (item.strip() if isinstance(item, str) else item)
    return item is None or (isinstance(item, float) and item != item)
