"""DiDPO's groups: similar lines of code in different rows. docs/algorithms.md gives the steps.

Each text is aligned with a bounded number of others, and each bucket is compared with a bounded number of
others. So the work is linear in the number of rows.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations, islice
from statistics import fmean
from typing import NamedTuple

from rlvr.algorithms.edits import Root
from rlvr.algorithms.matching import Likeness, LineMatcher, may_be_like

NEIGHBOURS = 16
"""Without a pair limit, a text is aligned with so many of those that follow it in sorted order."""
ALWAYS_COMPARED = 128
"""A bucket is compared with the first so many survivors of the merge, which come from the largest buckets."""
NEAREST_IN_LENGTH = 16
"""Of the later survivors, it is compared with so many of the next shorter, and as many of the next longer."""
NEAREST_WITH_LINE = 8
"""The same, for each of its lines, among the later survivors that have this line."""
MAX_GROUPS = 64


class Snippet(NamedTuple):
    """Consecutive lines of a root in a row."""

    row: int
    root: Root
    lines: range

    @property
    def text(self) -> str:
        """The code."""
        return "\n".join(self.root.lines[self.lines.start : self.lines.stop])

    @property
    def spans(self) -> Sequence[tuple[int, int]]:
        """Where each line is in the reply."""
        return self.root.spans[self.lines.start : self.lines.stop]


Snippets = list[Snippet]
Bucket = dict[int, Snippet]
"""At most one snippet for each row. The first stands for them all."""


def groupability(group: Snippets) -> float:
    """Rate a group by its snippets' length and their number."""
    lines = fmean([len(snippet.lines) for snippet in group])
    return (1 - math.exp(-lines / 8)) * (1 - math.exp(-(len(group) - 1) / 8))


def group_snippets(
    rows: Sequence[Sequence[Root]], similarity: float, pair_limit: int | None
) -> list[Snippets]:
    """Return the groups, the most groupable first. Each has a row at most once, and no line is in two."""
    wholes = [Snippet(row, root, range(len(root.lines))) for row, roots in enumerate(rows) for root in roots]
    merged = _merge(_fill_buckets(wholes, similarity, pair_limit), similarity)
    picked = _select([list(bucket.values()) for bucket in merged if len(bucket) > 1])
    groups = [group for group in _without_overlaps(picked) if len(group) > 1]
    return sorted(groups, key=groupability, reverse=True)


def _fill_buckets(wholes: Snippets, similarity: float, pair_limit: int | None) -> list[Bucket]:
    """Put whole texts, and the blocks that align in pairs of them, into a bucket for each text."""

    @cache  # The same two lines meet in many pairs.
    def alike(left: str, right: str) -> bool:
        possible = list(may_be_like(left, [right], similarity))
        return bool(possible) and Likeness(right, similarity).has(left)

    matcher_of = cache(LineMatcher)
    buckets = defaultdict[tuple[str, str, str], Bucket](dict)
    for whole in wholes:
        _put(buckets[whole.root.kind, "full", whole.text], [whole], whole.lines)
    for left, right in _pairs(wholes, pair_limit):
        root = left[0].root
        for text, left_lines, right_lines in _align(root.lines, matcher_of(right[0].root.lines), alike):
            bucket = buckets[root.kind, "block", text]
            _put(bucket, left, left_lines)
            _put(bucket, right, right_lines)
    return list(buckets.values())


def _put(bucket: Bucket, snippets: Iterable[Snippet], lines: range) -> None:
    """Add these lines of each snippet's root to a bucket, unless its row has as many there already."""
    for row, root, _ in snippets:
        if row not in bucket or len(bucket[row].lines) < len(lines):
            bucket[row] = Snippet(row, root, lines)


def _pairs(wholes: Snippets, limit: int | None) -> Iterator[tuple[Snippets, Snippets]]:
    """Yield the roots to align. Without a limit, those with the same text are aligned as one."""
    for kind in dict.fromkeys(whole.root.kind for whole in wholes):
        of_kind = [whole for whole in wholes if whole.root.kind == kind]
        if limit:
            for left, right in islice(combinations(of_kind, 2), limit):
                yield [left], [right]
            continue
        by_text = defaultdict[str, Snippets](list)
        for whole in of_kind:
            by_text[whole.text].append(whole)
        copies = [by_text[text] for text in sorted(by_text)]
        for place, left in enumerate(copies):
            for right in copies[place + 1 : place + 1 + NEIGHBOURS]:
                yield left, right


def _align(
    left: Sequence[str], right: LineMatcher, alike: Callable[[str, str], bool]
) -> Iterator[tuple[str, range, range]]:
    """Yield the blocks of lines that are equal or alike: the longer text, and the lines on each side."""
    left_done = right_done = 0
    for i, j, size in right.blocks(left):
        if left_done < i and right_done < j:
            left_text = "\n".join(left[left_done:i])
            right_text = "\n".join(right.lines[right_done:j])
            if alike(left_text, right_text):
                yield max(left_text, right_text, key=len), range(left_done, i), range(right_done, j)
        left_done = i + size
        right_done = j + size
        if size:
            yield "\n".join(left[i:left_done]), range(i, left_done), range(j, right_done)


class _ByLength:
    """The numbers of some survivors, sorted by the lengths of their texts."""

    def __init__(self) -> None:
        self._lengths: list[int] = []
        self._numbers: list[int] = []

    def add(self, number: int, length: int) -> None:
        """Add a survivor."""
        place = bisect_right(self._lengths, length)
        self._lengths.insert(place, length)
        self._numbers.insert(place, number)

    def nearest(self, length: int, count: int) -> list[int]:
        """Return up to `count` survivors on each side of a length."""
        place = bisect_left(self._lengths, length)
        return self._numbers[max(0, place - count) : place + count]


class _Survivors:
    """The texts of the buckets that were not merged into another, numbered in order."""

    def __init__(self, similarity: float) -> None:
        self._similarity = similarity
        self._texts: list[str] = []
        self._likenesses: list[Likeness] = []
        # These leave out the survivors that are always compared.
        self._later = _ByLength()
        self._later_with_line = defaultdict[str, _ByLength](_ByLength)

    def add(self, text: str) -> None:
        """Add the next survivor."""
        number = len(self._texts)
        self._texts.append(text)
        self._likenesses.append(Likeness(text, self._similarity))
        if number >= ALWAYS_COMPARED:
            self._later.add(number, len(text))
            for line in set(text.split("\n")):
                self._later_with_line[line].add(number, len(text))

    def first_like(self, text: str) -> int | None:
        """Return the number of the first candidate that a text is like."""
        for number in may_be_like(text, self._texts[:ALWAYS_COMPARED], self._similarity):
            if self._likenesses[number].has(text):
                return number
        near = self._near(text)
        for place in may_be_like(text, [self._texts[number] for number in near], self._similarity):
            if self._likenesses[near[place]].has(text):
                return near[place]
        return None

    def _near(self, text: str) -> list[int]:
        """Return the later survivors to compare. Similar code is near in length, and shares lines."""
        near = set(self._later.nearest(len(text), NEAREST_IN_LENGTH))
        for line in text.split("\n"):
            if line in self._later_with_line:
                near.update(self._later_with_line[line].nearest(len(text), NEAREST_WITH_LINE))
        return sorted(near)


def _merge(buckets: Iterable[Bucket], similarity: float) -> list[Bucket]:
    """Merge each bucket, from the largest down, into the first survivor that started with a similar text."""
    survivors = _Survivors(similarity)
    merged: list[Bucket] = []
    for bucket in sorted(buckets, key=len, reverse=True):
        text = next(iter(bucket.values())).text
        home = survivors.first_like(text)
        if home is None:
            survivors.add(text)
            merged.append(bucket)
        else:
            for snippet in bucket.values():
                _put(merged[home], [snippet], snippet.lines)
    return merged


def _select(buckets: list[Snippets]) -> list[Snippets]:
    """Pick, again and again, the bucket that adds most to its snippets' best groupability."""
    scores = [groupability(bucket) for bucket in buckets]
    best: dict[Snippet, float] = {}

    def rank(number: int) -> tuple[float, int]:
        gain = sum(max(0, scores[number] - best.get(snippet, 0)) for snippet in buckets[number])
        return -gain, number

    # A pick can only lower the others' gains. So only the bucket at the top needs its gain computed again.
    heap = sorted(rank(number) for number in range(len(buckets)))
    picked: list[Snippets] = []
    while heap and len(picked) < MAX_GROUPS:
        negative_gain, number = heap[0]
        if rank(number) != heap[0]:
            heapq.heapreplace(heap, rank(number))
            continue
        if -negative_gain <= 1e-12:
            break
        heapq.heappop(heap)
        picked.append(buckets[number])
        for snippet in buckets[number]:
            best[snippet] = max(best.get(snippet, 0), scores[number])
    return picked


def _without_overlaps(picked: list[Snippets]) -> list[Snippets]:
    """Give each line to the most groupable snippet that has it, and then to the longest."""
    scores = [groupability(bucket) for bucket in picked]
    entries = [(number, snippet) for number, bucket in enumerate(picked) for snippet in bucket]
    entries.sort(key=lambda entry: (-scores[entry[0]], -len(entry[1].lines)))
    groups: list[Snippets] = [[] for _ in picked]
    taken = defaultdict[tuple[int, Root], set[int]](set)
    for number, snippet in entries:
        lines = taken[snippet.row, snippet.root]
        if lines.isdisjoint(snippet.lines):
            lines.update(snippet.lines)
            groups[number].append(snippet)
    return groups
