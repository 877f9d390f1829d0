"""A list of tasks that takes little memory, since all of a run's are held at once, on a login node too."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rlvr.types import TASK_ID_HEX_DIGITS, Task, digest


class Tasks(Sequence[Task]):
    """A sequence that keeps each task pickled, in a third of the memory of its dictionaries and strings."""

    def __init__(self, tasks: Iterable[Task] = (), place: Callable[[], str] = str) -> None:
        """Read all of `tasks`. `place` tells where the one that was read last came from."""
        self.ids: list[str] = []
        """Each task's `id`, so that sets can be compared without unpickling and hashing their tasks."""
        self.places: list[str] = []
        """Each task's file and row, in words for a message."""
        self._items: list[bytes | Task] = []
        for task in tasks:
            self.ids.append(task.id)
            self.places.append(place())
            self._items.append(_pack(task))

    @classmethod
    def joined(cls, parts: Iterable["Tasks"]) -> "Tasks":
        """Concatenate several sequences of tasks."""
        result = cls()
        for part in parts:
            result.ids += part.ids
            result.places += part.places
            result._items += part._items
        return result

    @classmethod
    def interleaved(cls, parts: Iterable["Tasks"]) -> "Tasks":
        """Merge several sequences so that any prefix, such as `eval.limit` takes, has each in proportion."""
        parts = list(parts)
        progress = []  # How far through its own part each task is, from 0 to 1.
        for part in parts:
            progress += [index / len(part) for index in range(len(part))]

        order = sorted(range(len(progress)), key=lambda index: progress[index])
        return cls.joined(parts).pick(order)

    def pick(self, indices: Iterable[int]) -> "Tasks":
        """Return the tasks at these indices, in their order."""
        indices = list(indices)
        picked = Tasks()
        picked.ids = [self.ids[index] for index in indices]
        picked.places = [self.places[index] for index in indices]
        picked._items = [self._items[index] for index in indices]
        return picked

    def differ_only_in_metadata(self) -> bool:
        """Tell whether all tasks have one prompt, and an environment must build each from its metadata."""
        return len(set(self.ids)) == 1 and len(set(self.ids_with_metadata())) > 1

    def ids_with_metadata(self) -> list[str]:
        """Return a hash of each task's prompt and metadata. The label of its source does not count."""
        ids = []
        for task_id, task in zip(self.ids, self, strict=True):
            metadata = {str(key): value for key, value in task.metadata.items() if key != "data_source"}
            ids.append(digest(task_id, metadata)[:TASK_ID_HEX_DIGITS])
        return ids

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Task]:
        return map(_unpack, self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.pick(range(len(self))[index])
        return _unpack(self._items[index])


def _pack(task: Task) -> bytes | Task:
    """Pickle a task, or keep it as it is if that fails: one from a user's function may hold anything."""
    try:
        return pickle.dumps((task.prompt, task.reference, task.metadata))
    except (pickle.PicklingError, AttributeError, TypeError):
        return task


def _unpack(item: bytes | Task) -> Task:
    """Undo `_pack`."""
    if isinstance(item, bytes):
        return Task(*pickle.loads(item))
    return item
