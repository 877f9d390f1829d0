"""A value for each token, kept in arrays, with a prefix that several sequences share kept once.

As Python lists, a step of 8,000 long episodes would take tens of gigabytes, and each turn of a
conversation would hold another copy of all the turns before it.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import chain, takewhile
from typing import Any, TypeVar, overload

import numpy as np

T = TypeVar("T")

RECENT_LISTS = 64
"""So many of the lists that users' code has asked for are kept, so that indexing in a loop is cheap."""


class TokenArray(Sequence[Any]):
    """An immutable sequence of numbers that can be compared, sliced and added like a list.

    It is a row of numpy arrays, its `parts`. Adding or slicing shares them instead of copying, and so
    does a pickle of several sequences. `np.asarray` joins them.
    """

    __slots__ = ("_length", "_list", "parts")

    def __init__(self, parts: tuple[np.ndarray, ...] = (), length: int | None = None) -> None:
        self.parts = parts
        self._length = sum(map(len, parts)) if length is None else length
        self._list: list[Any] | None = None

    @classmethod
    def of(cls, values: Iterable[Any]) -> "TokenArray":
        """Return numbers in the least memory that holds them exactly."""
        if isinstance(values, TokenArray):
            return values
        array = np.asarray(values if isinstance(values, list | np.ndarray) else list(values))
        if len(array) == 0:
            return cls()
        if array[0] == array[-1] and (array == array[0]).all():
            return cls.repeated(array[0], len(array))
        narrow = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        return cls((narrow if (narrow == array).all() else array.copy(),))

    @classmethod
    def repeated(cls, value: Any, length: int) -> "TokenArray":
        """Return one value so many times, in the memory of one. Versions and advantages are often so."""
        return cls((np.broadcast_to(value, length),))

    def shared_length(self, other: "TokenArray") -> int:
        """Return the length of the common prefix. Parts that the two share are not looked into."""
        return _first_difference(self, other)[0]

    def starts_with(self, prefix: "TokenArray") -> bool:
        """Tell whether another sequence is a prefix of this one."""
        return len(prefix) <= len(self) and self.shared_length(prefix) == len(prefix)

    def tolist(self) -> list[Any]:
        """Return a new list of Python numbers."""
        return np.asarray(self).tolist()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(part.tolist() for part in self.parts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if len(self.parts) == 1:
            return np.array(self.parts[0], dtype=dtype, copy=copy)
        if not self.parts:
            return np.empty(0, dtype or np.int32)
        return np.concatenate(self.parts, dtype=dtype)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "TokenArray": ...
    def __getitem__(self, index: int | slice) -> Any:
        places = range(self._length)[index]
        if isinstance(places, int):
            return self._between(places, places + 1).parts[0].item()
        if places.step != 1:
            return TokenArray.of(np.asarray(self)[index])
        return self._between(places.start, places.stop)

    def _between(self, start: int, stop: int) -> "TokenArray":
        """Return a stretch. It is sought from the end, where the newest turn of a conversation is."""
        if start >= stop:
            return TokenArray()
        kept = []
        part_stop = self._length
        for part in reversed(self.parts):
            part_start = part_stop - len(part)
            if start <= part_start and part_stop <= stop:
                kept.append(part)  # The same object, by which a shared part is known again.
            elif part_start < stop:
                kept.append(part[max(start - part_start, 0) : stop - part_start])
            if part_start <= start:
                break
            part_stop = part_start
        return TokenArray(tuple(reversed(kept)), stop - start)

    def __add__(self, more: Iterable[Any]) -> "TokenArray":
        more = TokenArray.of(more)
        return TokenArray(self.parts + more.parts, self._length + len(more))

    def __radd__(self, before: Iterable[Any]) -> "TokenArray":
        return TokenArray.of(before) + self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TokenArray | list):
            return NotImplemented
        return len(other) == self._length and self.starts_with(TokenArray.of(other))

    def __lt__(self, other: "TokenArray") -> bool:
        return _first_difference(self, other)[1]

    def __repr__(self) -> str:
        return f"TokenArray({self.tolist()})"

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self.parts) == 1 and self.parts[0].strides == (0,):  # numpy would write every copy out.
            return TokenArray.repeated, (self.parts[0][0].item(), self._length)
        return TokenArray, (self.parts, self._length)


def _first_difference(left: TokenArray, right: TokenArray) -> tuple[int, bool]:
    """Return the length of the common prefix, and whether `left` sorts before `right`."""
    same = map(operator.is_, left.parts, right.parts)
    skipped = sum(takewhile(bool, same))  # A conversation has many parts, so no Python runs for each.
    length = sum(map(len, left.parts[:skipped]))

    # From here on, the borders between the parts may fall in different places.
    left_parts = iter(left.parts[skipped:])
    right_parts = iter(right.parts[skipped:])
    ours = next(left_parts, None)
    theirs = next(right_parts, None)
    while ours is not None and theirs is not None:
        size = min(len(ours), len(theirs))
        differs = ours[:size] != theirs[:size]
        place = int(differs.argmax())
        if differs[place]:
            return length + place, bool(ours[place] < theirs[place])
        length += size
        ours = ours[size:] if size < len(ours) else next(left_parts, None)
        theirs = theirs[size:] if size < len(theirs) else next(right_parts, None)
    return length, len(left) < len(right)


class _ListField:
    """A field that is kept as a `TokenArray`, under its name with an underscore, and read as a real list.

    Only a real list does for all that users may hand it to, such as `json.dumps` and tokenizers.
    """

    _recent: deque[TokenArray] = deque()  # noqa: RUF012 - one bound on memory for all fields

    def __init__(self, name: str) -> None:
        self._kept_as = f"_{name}"

    def __set__(self, owner: object, values: Any) -> None:
        if isinstance(values, Iterable):  # Users' tests of a reward put None where it does not look.
            array = TokenArray.of(values)
            # A new object on the same parts, so that no two owners ever hand out the same list.
            values = TokenArray(array.parts, len(array))
        object.__setattr__(owner, self._kept_as, values)  # The dataclass is frozen.

    def __get__(self, owner: object, _: type | None = None) -> Any:
        if owner is None:
            return self
        array = getattr(owner, self._kept_as)
        if not isinstance(array, TokenArray):
            return array
        values = array._list
        if values is None:
            values = array._list = array.tolist()
            self._recent.append(array)
            if len(self._recent) > RECENT_LISTS:
                self._recent.popleft()._list = None
        return values


class ListsInArrays:
    """The base of a dataclass with fields that are `kept_in_arrays`."""

    @property
    def __dict__(self) -> dict[str, Any]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Show lists to `vars` too, so that `json.dumps(episode, default=vars)` works."""
        dataclass: Any = self
        return {field.name: getattr(self, field.name) for field in fields(dataclass)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():  # Pickle would write to what `__dict__` returns.
            object.__setattr__(self, name, value)


def kept_in_arrays(*names: str) -> Callable[[type[T]], type[T]]:
    """Have a `ListsInArrays` keep these list fields as `TokenArray`s, which `kept_array` gives."""

    def decorate(kind: type[T]) -> type[T]:
        for name in names:
            setattr(kind, name, _ListField(name))
        return kind

    return decorate


def kept_array(owner: ListsInArrays, name: str) -> TokenArray:
    """Return a field as it is kept, without the cost of a list."""
    return getattr(owner, f"_{name}")


def as_field(array: TokenArray) -> list[Any]:
    """Let a `TokenArray` be given for a field that is `kept_in_arrays`, whose declared type is a list."""
    return array  # pyright: ignore[reportReturnType] - the field takes any sequence
