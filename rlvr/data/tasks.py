"""A list of tasks that takes little memory, since all of a run's are held at once, on a login node too."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from rlvr.content import images_in
from rlvr.images import Image, pickle_by_reference
from rlvr.types import TASK_ID_HEX_DIGITS, Message, Task, digest


class Variant(Task):
    """One of a source's tasks that all have the same prompt, such as the mazes of an environment.

    Its id is that of its prompt, followed by a hash of the rest. It is worked out once, and so does not
    change if an agent writes to the metadata.
    """

    __slots__ = ("known_id",)  # A slot stays out of `vars`, which is what a run stores.
    known_id: str

    @property
    def id(self) -> str:
        """A hash of the prompt, and one of the reference and the metadata. A source's label is left out."""
        if not hasattr(self, "known_id"):
            metadata = {str(key): value for key, value in self.metadata.items() if key != "data_source"}
            self.known_id = super().id + digest(self.reference, metadata)[:TASK_ID_HEX_DIGITS]
        return self.known_id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and vars(self) == vars(other)

    __hash__ = Task.__hash__


class Tasks(Sequence[Task]):
    """A sequence that keeps each task pickled, in a third of the memory of its dictionaries and strings."""

    def __init__(self, tasks: Iterable[Task] = (), place: Callable[[], str] = str) -> None:
        """Read all of `tasks`. `place` tells where the one that was read last came from."""
        self.ids: list[str] = []
        """Each task's `id`, so that sets can be compared without unpickling and hashing their tasks."""
        self.places: list[str] = []
        """Each task's file and row, in words for a message."""
        self.images: list[tuple[Image, ...]] = []
        """The images anywhere in each task. Its pickle only refers to them."""
        self._items: list[bytes | Task] = []
        for task in tasks:
            self.ids.append(task.id)
            self.places.append(place())
            item, images = _pack(task)
            self._items.append(item)
            self.images.append(images)

    @classmethod
    def joined(cls, parts: Iterable["Tasks"]) -> "Tasks":
        """Concatenate several sequences of tasks."""
        result = cls()
        for part in parts:
            result.ids += part.ids
            result.places += part.places
            result.images += part.images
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
        picked.images = [self.images[index] for index in indices]
        picked._items = [self._items[index] for index in indices]
        return picked

    @property
    def prompt_ids(self) -> list[str]:
        """The hash of each task's prompt. Only for a `Variant` is that not its whole id."""
        return [task_id[:TASK_ID_HEX_DIGITS] for task_id in self.ids]

    @property
    def are_variants(self) -> bool:
        """Whether the tasks are told apart by more than their prompts."""
        return self.ids != self.prompt_ids

    def as_variants(self) -> "Tasks":
        """Return the same tasks, with ids that cover their references and metadata."""
        variants = Tasks(Variant(task.prompt, task.reference, task.metadata) for task in self)
        variants.places = list(self.places)
        return variants

    def place_of_image(self) -> str | None:
        """Return the place of the first task that shows the policy an image, or None if none does."""
        for index, images in enumerate(self.images):
            if images and images_in(_all_messages(self[index])):
                return self.places[index]
        return None

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Task]:
        # As a generator, this keeps `self`, and with it the images that the pickles refer to.
        yield from map(_unpack, self._items, self.ids)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.pick(range(len(self))[index])
        return _unpack(self._items[index], self.ids[index])


def _all_messages(task: Task) -> list[Message]:
    """Return a task's prompt and, if it is a demonstration, the messages of its conversations."""
    talks = task.reference if isinstance(task.reference, list) else []
    later = [talk["messages"] for talk in talks if isinstance(talk, dict) and "messages" in talk]
    return list(chain(task.messages, *later))


def _pack(task: Task) -> tuple[bytes | Task, tuple[Image, ...]]:
    """Pickle a task, or keep it as it is if that fails: one from a user's function may hold anything."""
    try:
        return pickle_by_reference((task.prompt, task.reference, task.metadata))
    except (pickle.PicklingError, AttributeError, TypeError):
        return task, tuple(task.images)


def _unpack(item: bytes | Task, task_id: str) -> Task:
    """Undo `_pack`."""
    if not isinstance(item, bytes):
        return item
    if len(task_id) == TASK_ID_HEX_DIGITS:
        return Task(*pickle.loads(item))
    variant = Variant(*pickle.loads(item))
    variant.known_id = task_id
    return variant
