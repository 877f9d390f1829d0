"""Compare texts and lists of lines with the very results of `difflib.SequenceMatcher`, but faster.

difflib takes the longest block that two sequences share, the earliest on a tie, and does the same on each
side of it. It finds each block by a loop in Python over all equal pairs of elements, which is what takes
the time. Tests hold this module against difflib.
"""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from rapidfuzz import process
from rapidfuzz.distance import Indel, Postfix, Prefix

Block = tuple[int, int, int]
"""Where a shared block starts in the first sequence and in the second, and its length."""

AUTOJUNK_LENGTH = 200
"""In a second text of this length or more, difflib starts no block from a frequent character."""
ROUNDING = 1e-6
"""Room for a bound that equals the threshold, but is computed another way."""


class LineMatcher:
    """An index of one list of lines, which finds the blocks that other lists share with it.

    The result is that of `SequenceMatcher(None, other, lines, autojunk=False).get_matching_blocks()`.
    """

    def __init__(self, lines: Sequence[str]) -> None:
        self.lines = lines
        self._places: dict[str, list[int]] = {}
        for place, line in enumerate(lines):
            self._places.setdefault(line, []).append(place)

    def blocks(self, other: Sequence[str]) -> list[Block]:
        """Return the shared blocks in order. As in difflib, the last is an empty one at the very end."""
        # As in difflib, `i` is a place in `other` and `j` one in `self.lines`.
        # The heap gives the longest run first, and the earliest on a tie, which is difflib's choice.
        heap = [(-size, i, j) for i, j, size in self._runs(other)]
        heapq.heapify(heap)
        blocks = [(0, 0, 0), (len(other), len(self.lines), 0)]  # An empty block marks each end.
        while heap:
            negative_size, i, j = heapq.heappop(heap)
            size = -negative_size

            # The run is no longer than any block so far. So it can reach into only one gap between them.
            gap = bisect_left(blocks, (i + 1,))
            i_before, j_before, size_before = blocks[gap - 1]
            i_after, j_after, _ = blocks[gap]

            # Only the part from `start` to `stop` is in that gap. A run that is cut must compete again.
            start = max(0, i_before + size_before - i, j_before + size_before - j)
            stop = min(size, i_after - i, j_after - j)
            if stop - start == size:
                blocks.insert(gap, (i, j, size))
            elif stop > start:
                heapq.heappush(heap, (start - stop, i + start, j + start))
        return blocks[1:]

    def _runs(self, other: Sequence[str]) -> Iterator[Block]:
        """Yield each run of equal lines that cannot be made longer."""
        lines = self.lines
        for i, line in enumerate(other):
            for j in self._places.get(line, ()):
                if i and j and other[i - 1] == lines[j - 1]:
                    continue  # It is part of a run that started earlier.
                size = 1
                most = min(len(other) - i, len(lines) - j)
                while size < most and other[i + size] == lines[j + size]:
                    size += 1
                yield i, j, size


def may_be_like(text: str, others: Sequence[str], least: float) -> Iterator[int]:
    """Yield, in order, the places of the texts whose ratio with `text` could be as high as `least`.

    difflib's blocks are a common subsequence, so the longest of those gives an upper bound.
    """
    cutoff = max(0, least - ROUNDING)
    matches = process.extract_iter(text, others, scorer=Indel.normalized_similarity, score_cutoff=cutoff)
    return (place for _, _, place in matches)


class Likeness:
    """The set of all texts that are like one text.

    It has `other` if `SequenceMatcher(None, other, text).ratio()` is at least `least`.
    """

    def __init__(self, text: str, least: float) -> None:
        self.text = text
        self._least = least

    def has(self, other: str) -> bool:
        """Tell whether another text is like this one. Matching stops as soon as the answer is certain."""
        if other == self.text:
            return True

        is_long = len(self.text) >= AUTOJUNK_LENGTH
        usable = other.translate(self._rare) if is_long else "1" * len(other)
        half_length = (len(other) + len(self.text)) / 2  # The ratio is the matched characters over this.

        # The parts that are still to be matched. The loop appends to them as it goes.
        parts = [(other, self.text, usable)]
        possible = min(len(other), len(self.text))  # The most characters that can match in those parts.
        matched = 0
        for a, b, usable in parts:
            is_reached = matched / half_length >= self._least
            is_out_of_reach = (matched + possible) / half_length < self._least
            if is_reached or is_out_of_reach:
                break

            possible -= min(len(a), len(b))
            i, j, size = _longest_block(a, b, usable)
            if not size:
                continue
            matched += size

            before = min(i, j)
            if before:
                parts.append((a[:i], b[:j], usable[:i]))
                possible += before
            after = min(len(a) - i, len(b) - j) - size
            if after:
                parts.append((a[i + size :], b[j + size :], usable[i + size :]))
                possible += after
        return matched / half_length >= self._least

    @cached_property
    def _rare(self) -> dict[int, str]:
        """A table for `str.translate`, which gives "1" for a character that is rare in the text, else "0"."""
        # This is difflib's own bound: a character that occurs more often is frequent.
        most = len(self.text) // 100 + 1
        rare = {ord(character): "1" for character, count in Counter(self.text).items() if count <= most}
        return defaultdict(lambda: "0", rare)


def _longest_block(a: str, b: str, usable: str) -> Block:
    """Find the longest run of usable characters that two texts share, and extend it over any equal ones.

    `usable` has "1" or "0" for each character of `a`.
    """
    i = 0
    j = 0
    size = 0
    place = usable.find("1")
    while place >= 0:
        # Only a longer run is of interest, and `str.find` looks for it.
        found = b.find(a[place : place + size + 1])
        if found >= 0:
            end = usable.find("0", place)
            i = place
            j = found
            usable_run = a[place:end] if end >= 0 else a[place:]
            size = Prefix.similarity(usable_run, b[found:])  # The length of their common prefix.
        else:
            place += 1
        place = usable.find("1" * (size + 1), place)

    before = Postfix.similarity(a[:i], b[:j])
    return i - before, j - before, before + Prefix.similarity(a[i:], b[j:])
