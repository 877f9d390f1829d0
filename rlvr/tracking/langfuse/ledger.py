"""What a Langfuse project has of a run. A span sent twice is kept twice, so intent is noted first."""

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
    """A piece of a records file, and the traces that are made of it."""

    file: str
    start: int
    end: int
    checksum: int
    step: int
    seed: str
    """Its traces' ids derive from this, so a step that is played again never shares them."""
    time: float
    """Stands in for times that the records lack."""
    sample_rate: float
    traces: list[str]


class Ledger:
    """A file of notes that only grows, and the state that they add up to."""

    def __init__(self, path: Path) -> None:
        self.path, self._read = path, 0
        self.entries = defaultdict[str, dict[int, Entry]](dict)
        self.sent: set[str] = set()
        """The ids of the acknowledged traces and data set items."""
        self.tried: dict[str, float] = {}
        """When each trace was last handed over, if no answer was noted."""
        self._checked = defaultdict[str, int](int)

    def refresh(self) -> None:
        """Read the notes that are new, which another uploader may have written."""
        for piece in pieces(self.path, self._read):
            self._read = piece.end
            for note in piece.records():
                self._apply(note)

    def note(self, *, durable: bool = False, **note: Any) -> None:
        """Append a note, on a new line even if a killed uploader left half of one."""
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps(note)}\n")
        if durable:
            sync(self.path)
        self.refresh()

    def attempt(self, traces: Iterable[str]) -> None:
        """Note that traces are about to be sent."""
        self.note(tried=list(traces), time=time.time(), durable=True)

    def lost(self, folder: Path, file: str) -> list[Entry]:
        """Return the entries that a resume has cut from a file. One that was deleted has lost none."""
        entries = list(self.entries[file].values())

        def is_gone(entry: Entry) -> bool:
            return checksum(folder / file, entry.start, entry.end) != entry.checksum

        if (folder / file).exists() and any(map(is_gone, entries[max(self._checked[file] - 1, 0) :])):
            return entries[next((i for i, entry in enumerate(entries) if is_gone(entry)), len(entries)) :]
        self._checked[file] = len(entries)
        return []

    def _apply(self, note: dict[str, Any]) -> None:
        """Take one note in."""
        if "entry" in note:
            entry = Entry(**note["entry"])
            self.entries[entry.file][entry.start] = entry
        if "cut" in note:
            file, first = note["cut"]
            self.entries[file] = {start: e for start, e in self.entries[file].items() if start < first}
            self._checked[file] = 0
        self.tried |= dict.fromkeys(note.get("tried", []), note.get("time", 0.0))
        for name in note.get("sent", []):
            self.sent.add(name)
            self.tried.pop(name, None)
