"""Put a row's images into its messages, wherever its layout has them.

The readers of rows join, compare and split texts. So `take_out` leaves them a row in which each image is a
label within a text, and `put_back` turns the labels in the task that they make into content parts.

An image in a column goes where the text has `<image>`, as in verl, or where a message has the part
`{"type": "image"}`, as in TRL. With neither, it goes before the first user message.
"""

import logging
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rlvr.content import IMAGE_MARKER, content_of, has_pixels, is_image_part, source_of
from rlvr.data.columns import column_name
from rlvr.data.config import Columns
from rlvr.data.demonstrations import shared_prompt
from rlvr.data.files import Row
from rlvr.data.image_cells import (
    holds_pixels,
    image_columns,
    is_image_cell,
    is_plain_text,
    items_of,
    load_image,
    names_image_file,
    names_other_file,
)
from rlvr.data.messages import parse_messages_cell
from rlvr.errors import RunError
from rlvr.image_files import ImageError, at_place
from rlvr.images import Image
from rlvr.types import Message, Task

log = logging.getLogger(__name__)

_MARK = secrets.token_hex(8)
"""No row can spell a label."""
_SLOT = f"<{_MARK}>"
"""The label of a part that waits for the next image of a column."""
_LABEL = rf"<{_MARK}(?P<hash>\w+)>"
_PART_LABELS = re.compile(rf"{_LABEL}|(?P<slot>{_SLOT})")
_LABELS_AND_MARKERS = re.compile(rf"{_LABEL}|(?P<slot><image(?:[ _](?P<number>\d+))?>)")
"""MMMU numbers its markers: `<image 2>`."""

RESIZING_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
"""What verl and Qwen's tools take beside an image."""


class RowImages:
    """Handles the images of one source's rows, one row after another.

    Args:
        folder: Where a relative path starts.
        columns: The user's names for the columns.
    """

    def __init__(self, folder: Path, columns: Columns) -> None:
        self._folder = folder
        self._columns = columns
        self._has_named_columns = bool(columns.images or "." in (columns.prompt or ""))
        self._warn_once = cache(log.warning)
        self._source_has_images = False
        self._rows_without = 0
        self._first_without = ""
        """How many rows have no image, and the place of the first."""
        self._first_lone_marker = ""
        """The place of the first row that has a marker and no image."""

        # The row that was taken out last.
        self._place = ""
        self._in_columns: list[Image] = []
        self._in_parts: dict[str, Image] = {}
        self._has_slots = False
        self._names: Row = {}
        """Its image columns that are only names of files. A reward may want those."""

    def take_out(self, place: str, row: Row) -> Row:
        """Load a row's images, and return the row with only text."""
        self._place = place
        self._in_parts = {}
        self._in_columns = []
        self._has_slots = False
        self._names = {}
        # Most data is text, and a million rows of that must not wait for a search.
        if self._has_named_columns or not is_plain_text(row):
            with at_place(place):
                row = self._text_row(row)

        if self._in_columns or self._in_parts:
            self._source_has_images = True
        elif not self._columns.hides_images:
            self._rows_without += 1
            self._first_without = self._first_without or place
        return row

    def put_back(self, task: Task, *, is_example: bool) -> Task:
        """Give a task the images of the row that it was made of. An example's reference has conversations."""
        if not self._in_columns and not self._in_parts and not self._has_slots:
            talks = task.reference if is_example else [{"messages": task.messages}]
            if not self._first_lone_marker and any(map(_has_marker, talks[0]["messages"])):
                self._first_lone_marker = self._place
            return task

        with at_place(self._place):
            if is_example:
                talks = [talk | {"messages": self._with_images(talk["messages"])} for talk in task.reference]
                return replace(task, prompt=shared_prompt(talks), reference=talks)
            prompt = self._with_images(task.messages)
            return Task(prompt, task.reference, _without_labels(task.metadata) | self._names)

    def finish(self) -> None:
        """Deal with the rows that have no image. In a source without any, a marker may be mere text."""
        if self._columns.images and self._rows_without and not self._source_has_images:
            log.warning(
                f"{self._source}: no row has an image in `{self._columns.images}`. "
                "The model is shown none. Give columns.images the name of a whole column."
            )
        if self._source_has_images and self._rows_without and not self._first_lone_marker:
            log.warning(
                f"{self._rows_without} row(s) have no image, though others do, and are kept as text. "
                f"The first: {self._first_without}"
            )
        if not self._first_lone_marker or self._columns.hides_images:
            return
        problem = f"{self._first_lone_marker}: the row has the marker {IMAGE_MARKER}, and no image."
        if self._source_has_images:
            raise RunError(f"{problem} Give it its image, or remove the marker.")
        log.warning(f"{problem} It stays text. If a column has the images, set columns={{images: NAME}}.")

    def _text_row(self, row: Row) -> Row:
        """Load the images of a row's columns and messages, and copy it without them."""
        headers = self._image_headers(row)
        self._in_columns = [self._load(item) for header in headers for item in items_of(row[header])]
        self._names = {header: row[header] for header in headers if names_image_file(row[header])}

        if self._columns.hides_images or headers:  # Any others have been weighed against the chosen.
            headers += [header for header in row if header not in headers and _is_usual(header, row)]
        text_row = {name: self._labelled_cell(cell) for name, cell in row.items() if name not in headers}
        if not (self._in_columns or self._in_parts or self._columns.hides_images):
            self._warn_of_unused(text_row)
        return text_row

    def _image_headers(self, row: Row) -> list[str]:
        """Return the columns whose images the policy is shown."""
        if "images" not in self._columns.model_fields_set:
            # A repository's `image` is a container's, and may be a URL.
            return [] if "test_command" in row else image_columns(row)
        wanted = column_name(self._columns.images or "")
        return [header for header in row if wanted and column_name(header) == wanted]

    def _load(self, value: Any) -> Image:
        """Load the image of a cell or a part."""
        if isinstance(value, dict) and any(value.get(key) for key in RESIZING_KEYS):
            self._warn_once(
                f"{self._source}: the sizes that are given beside images are not used. "
                "Set one for all images in model.processor_args."
            )
        return load_image(value, self._folder)

    @property
    def _source(self) -> str:
        """The name of the file or the data set."""
        return self._place.rpartition(", ")[0] or self._place

    def _labelled_cell(self, cell: Any) -> Any:
        """Return a cell with labels for the images of any messages in it."""
        if isinstance(cell, str):
            parsed = parse_messages_cell(cell) if "image" in cell else cell
            labelled = self._labelled(parsed)
            return cell if labelled is parsed else labelled
        holds_files = isinstance(cell, dict | list) and holds_pixels(cell) and not has_pixels(cell)
        if holds_files and is_image_cell(cell):
            # Such a column may be a mask, for the reward. As bytes, all of it would stay in memory.
            images = list(map(self._load, items_of(cell)))
            return images if isinstance(cell, list) else images[0]
        return self._labelled(cell)

    def _labelled(self, value: Any) -> Any:
        """Label the images of the messages at any depth of a value. Without any, return the value itself."""
        if isinstance(value, dict):
            if value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}:
                return self._labelled_message(value)
            copy = {key: self._labelled(item) for key, item in value.items()}
            return value if all(copy[key] is value[key] for key in value) else copy
        # A list of numbers may be all the tokens of an episode.
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            items = list(map(self._labelled, value))
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        return value

    def _labelled_message(self, message: Message) -> Message:
        """Label the images among a message's parts, and those beside its text, where Ollama has them."""
        key = "content" if "content" in message else "value"
        content = message.get(key)
        headers = image_columns(message) if len(message) > 2 else []
        has_parts = isinstance(content, list) and any(map(is_image_part, content))
        if not headers and not has_parts:
            return message

        parts = [{"image": item} for header in headers for item in items_of(message[header])]
        parts += content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
        rest = {name: value for name, value in message.items() if name not in headers}
        return rest | {key: [self._label(part) if is_image_part(part) else part for part in parts]}

    def _label(self, part: dict[str, Any]) -> dict[str, Any]:
        """Return the text part that stands for an image's part."""
        if self._columns.hides_images:
            return {"type": "text", "text": ""}
        if source_of(part) is None:
            self._has_slots = True
            return {"type": "text", "text": _SLOT}
        image = self._load(part)
        self._in_parts[image.hash] = image
        return {"type": "text", "text": f"<{_MARK}{image.hash}>"}

    def _warn_of_unused(self, row: Row) -> None:
        """Warn of a column that seems to hold images, in a row whose policy is shown none."""
        for header, cell in row.items():
            if is_image_cell(cell) or names_other_file(header, cell, self._folder):
                self._warn_once(
                    f"{self._source}: the model is not shown the images in `{header}`. "
                    f"If it should be, set columns={{images: {header}}}."
                )

    def _with_images(self, messages: list[Message]) -> list[Message]:
        """Return a conversation with an image in the place of each label and marker."""
        # Beside typed parts, or without a column of images, a marker is text that somebody wrote.
        pattern = _LABELS_AND_MARKERS if self._in_columns and not self._has_slots else _PART_LABELS
        numbers: list[int] = []  # For each slot so far, which of the columns' images it wants, from 1.

        def image_for(match: re.Match[str]) -> Image | str:
            if match["hash"]:
                return self._in_parts[match["hash"]]
            numbers.append(int(match.groupdict().get("number") or len(numbers) + 1))
            return self._in_columns[numbers[-1] - 1] if 0 < numbers[-1] <= len(self._in_columns) else ""

        all_pieces = []
        for message in messages:
            takes_images = message["role"] in ("user", "tool")
            if not takes_images and _MARK in message["content"]:
                raise ImageError(
                    f"A message of the {message['role']} has an image. Move it to the user's or a tool's."
                )
            all_pieces.append(
                _split(message["content"], pattern if takes_images else _PART_LABELS, image_for)
            )

        if numbers and set(numbers) != set(range(1, len(self._in_columns) + 1)):
            marker = "image parts" if self._has_slots else f"markers {IMAGE_MARKER}"
            raise ImageError(
                f"The row has {len(self._in_columns)} image(s), and its {len(numbers)} {marker} do not match "
                "them. Give each image one, in the user's or a tool's message."
            )
        if not numbers:
            self._put_first(messages, all_pieces)
        return [
            message | {"content": content_of(pieces)}
            for message, pieces in zip(messages, all_pieces, strict=True)
        ]

    def _put_first(self, messages: list[Message], all_pieces: list[list[str | Image]]) -> None:
        """Put the columns' images before the pieces of the first user message."""
        # A data set may have each image twice: in its place, and in a column for the hub's viewer.
        new = [image for image in self._in_columns if image.hash not in self._in_parts]
        roles = [message["role"] for message in messages]
        if new and "user" not in roles:
            raise ImageError("The row has an image, and no user message to show it in. Add one.")
        if new:
            all_pieces[roles.index("user")][:0] = new


def _is_usual(header: str, row: Row) -> bool:
    """Tell whether a column would be taken for the images, if it were the only one."""
    return bool(image_columns({header: row[header]}))


def _has_marker(message: Message) -> bool:
    """Tell whether a user's message has the marker of an image."""
    return message["role"] == "user" and IMAGE_MARKER in message["content"]


def _split(
    text: str, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], Image | str]
) -> list[str | Image]:
    """Split a text at a pattern's matches, and put what `replacement` gives for each between the pieces."""
    pieces = []
    done = 0
    for match in pattern.finditer(text):
        pieces += [text[done : match.start()], replacement(match)]
        done = match.end()
    return [*pieces, text[done:]]


def _without_labels(value: Any) -> Any:
    """Copy metadata with a plain marker for each label, which differs from one process to the next."""
    if isinstance(value, dict):
        return {key: _without_labels(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_labels, value))
    return _PART_LABELS.sub(IMAGE_MARKER, value) if isinstance(value, str) else value
