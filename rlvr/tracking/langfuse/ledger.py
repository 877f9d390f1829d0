"""The record of what a Langfuse project has of a run.

Langfuse keeps a span twice if it is sent twice. So an attempt is noted before it is made, and an uploader
that finds an attempt without an answer asks the server what arrived.

The file has a JSON note on each line, of one of four kinds:

    entry   a piece of a records file has been turned into these traces
    tried   these traces are about to be sent
    sent    the server has acknowledged these traces or data set items
    cut     a resume has replaced a records file from this byte on
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr.tracking.reading import checksum, pieces
from rlvr.utils.files import sync


@dataclass
class Entry:
    """A piece of a records file, and the ids of the traces that are made of it."""

    file: str
    start: int
    end: int
    checksum: int
    step: int
    seed: str
    """Its traces' ids derive from this, so a step that is run again never shares them."""
    time: float
    """Stands in for times that the records lack."""
    sample_rate: float
    """The highest rate at which its groups have been sampled."""
    traces: list[str]


class Ledger:
    """A file of notes that only grows, and the state that they add up to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
        """By the name of the records file, and then by the piece's first byte."""
        self.sent: set[str] = set()
        """The ids of the acknowledged traces and data set items."""
        self.tried: dict[str, float] = {}
        """When each trace was last handed over, if no answer was noted."""
        self._bytes_read = 0
        self._verified: defaultdict[str, int] = defaultdict(int)
        """How many of each file's entries were in place at the last look."""

    def refresh(self) -> None:
        """Read the notes that are new, which another uploader may have written."""
        for piece in pieces(self.path, self._bytes_read):
            self._bytes_read = piece.end
            for note in piece.records():
                self._apply(note)

    def note(self, *, durable: bool = False, **note: Any) -> None:
        """Append a note and apply it. A `durable` one is on the disk when this returns."""
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps(note)}\n")  # A killed uploader may have left half a line.
        if durable:
            sync(self.path)
        self.refresh()

    def attempt(self, traces: Iterable[str]) -> None:
        """Note that traces are about to be sent."""
        self.note(tried=list(traces), time=time.time(), durable=True)

    def lost(self, folder: Path, file: str) -> list[Entry]:
        """Return the entries that a resume has cut from a file. A file that was deleted has lost none."""
        path = folder / file
        entries = list(self.entries[file].values())

        def is_gone(entry: Entry) -> bool:
            return checksum(path, entry.start, entry.end) != entry.checksum

        # A resume cuts a file's end. So if the last verified entry is still there, those before it are too.
        to_verify = entries[max(self._verified[file] - 1, 0) :]
        if not path.exists() or not any(map(is_gone, to_verify)):
            self._verified[file] = len(entries)
            return []

        for index, entry in enumerate(entries):
            if is_gone(entry):
                return entries[index:]
        return []

    def _apply(self, note: dict[str, Any]) -> None:
        """Update the state by one note."""
        if "entry" in note:
            entry = Entry(**note["entry"])
            self.entries[entry.file][entry.start] = entry
        if "cut" in note:
            file, cut_at = note["cut"]
            self.entries[file] = {
                start: entry for start, entry in self.entries[file].items() if start < cut_at
            }
            self._verified[file] = 0
        for trace_id in note.get("tried", []):
            self.tried[trace_id] = note.get("time", 0.0)
        for sent_id in note.get("sent", []):
            self.sent.add(sent_id)
            self.tried.pop(sent_id, None)
