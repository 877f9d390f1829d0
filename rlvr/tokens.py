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
FIRST_WINDOW = 256
"""A comparison starts with so many values and then doubles them, since a group's replies differ early."""


class TokenArray(Sequence[Any]):
    """An immutable sequence of numbers that can be compared, sliced and added like a list.

    It is a row of numpy arrays, its `parts`. Adding or slicing shares them instead of copying, and so
    does a pickle of several sequences. `np.asarray` joins them. Make one with `of` or `repeated`.

    Args:
        parts: Arrays of one dimension, none of them empty, which nobody changes afterwards.
        length: The sum of their lengths, if the caller knows it.
    """

    __slots__ = ("_length", "_list", "parts")

    def __init__(self, parts: tuple[np.ndarray, ...] = (), length: int | None = None) -> None:
        self.parts = parts
        self._length = sum(map(len, parts)) if length is None else length
        self._list: list[Any] | None = None
        """The list that a `_ListField` has handed out for this array, while it is among the recent ones."""

    @classmethod
    def of(cls, values: Iterable[Any]) -> "TokenArray":
        """Return numbers as a `TokenArray`: one value if all are equal, and 32 bits each if that is exact."""
        if isinstance(values, TokenArray):
            return values
        if not isinstance(values, list | np.ndarray):
            values = list(values)
        array = np.asarray(values)
        if len(array) == 0:
            return cls()

        # Comparing the two ends first spares most arrays the full scan.
        if array[0] == array[-1] and (array == array[0]).all():
            return cls.repeated(array[0], len(array))

        narrow = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        if (narrow == array).all():
            return cls((narrow,))
        return cls((array.copy(),))  # The caller may go on to change its own array.

    @classmethod
    def repeated(cls, value: Any, length: int) -> "TokenArray":
        """Return one value so many times, in the memory of one. Versions and advantages are often so."""
        return cls((np.broadcast_to(value, length),))

    def shared_length(self, other: "TokenArray") -> int:
        """Return the length of the common prefix. Parts that the two share are not looked into."""
        length, _ = _first_difference(self, other)
        return length

    def starts_with(self, prefix: "TokenArray") -> bool:
        """Tell whether another sequence is a prefix of this one."""
        return len(prefix) <= len(self) and self.shared_length(prefix) == len(prefix)

    def any(self) -> bool:
        """Tell whether any value is not 0. Of a repeated value, only one is looked at."""
        return any(part[0] if part.strides == (0,) else part.any() for part in self.parts)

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
        # A range treats negative indices and those out of bounds just as a list does.
        positions = range(self._length)[index]
        if isinstance(positions, int):
            one_value = self._between(positions, positions + 1)
            return one_value.parts[0].item()
        if positions.step != 1:
            return TokenArray.of(np.asarray(self)[index])
        return self._between(positions.start, positions.stop)

    def _between(self, start: int, stop: int) -> "TokenArray":
        """Return the values from `start` up to `stop`, without copying them."""
        if start >= stop:
            return TokenArray()

        # The search starts at the end, where the newest turn of a conversation is.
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
        _, sorts_first = _first_difference(self, other)
        return sorts_first

    def __repr__(self) -> str:
        return f"TokenArray({self.tolist()})"

    def __reduce__(self) -> tuple[Any, ...]:
        is_repeated = len(self.parts) == 1 and self.parts[0].strides == (0,)
        if is_repeated:  # numpy would write every copy out.
            value = self.parts[0][0].item()
            return TokenArray.repeated, (value, self._length)
        return TokenArray, (self.parts, self._length)


def _first_difference(left: TokenArray, right: TokenArray) -> tuple[int, bool]:
    """Return the length of the common prefix, and whether `left` sorts before `right`."""
    # Leading parts that are the very same objects need no comparison. A conversation has many of them,
    # so they are counted by built-in functions, without a loop in Python.
    is_same_part = map(operator.is_, left.parts, right.parts)
    skipped = sum(takewhile(bool, is_same_part))
    length = sum(map(len, left.parts[:skipped]))

    # From here on, the borders between the parts may fall in different places.
    left_parts = iter(left.parts[skipped:])
    right_parts = iter(right.parts[skipped:])
    left_part = next(left_parts, None)
    right_part = next(right_parts, None)
    window = FIRST_WINDOW
    while left_part is not None and right_part is not None:
        size = min(len(left_part), len(right_part), window)
        window *= 2
        differs = left_part[:size] != right_part[:size]
        first = int(differs.argmax())  # This is also 0 if nothing differs.
        if differs[first]:
            return length + first, bool(left_part[first] < right_part[first])

        length += size
        left_part = left_part[size:] if size < len(left_part) else next(left_parts, None)
        right_part = right_part[size:] if size < len(right_part) else next(right_parts, None)

    # One is a prefix of the other.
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
            values = array.tolist()
            array._list = values
            self._recent.append(array)
            if len(self._recent) > RECENT_LISTS:
                oldest = self._recent.popleft()
                oldest._list = None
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
    """Make a decorator for a `ListsInArrays` dataclass, which then keeps these list fields as `TokenArray`s.

    Reading such a field gives a list, and `kept_array` gives the array.
    """

    def decorate(kind: type[T]) -> type[T]:
        for name in names:
            setattr(kind, name, _ListField(name))
        return kind

    return decorate


def kept_array(owner: ListsInArrays, name: str) -> TokenArray:
    """Return the `TokenArray` behind a field that is `kept_in_arrays`, without the cost of a list."""
    return getattr(owner, f"_{name}")


def as_field(array: TokenArray) -> list[Any]:
    """Let a `TokenArray` be given for a field that is `kept_in_arrays`, whose declared type is a list."""
    return array  # pyright: ignore[reportReturnType] - the field takes any sequence
