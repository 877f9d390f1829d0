"""DiDPO's groups: similar lines of code in different rows. docs/algorithms.md gives the steps.

A bucket collects the snippets that have one text. Buckets with similar texts are merged, and a survivor is a
bucket that was not merged into another. The best survivors become the groups.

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
"""At most so many buckets become groups."""
GROUPABILITY_SCALE = 8
"""Groupability levels off beyond about so many lines, and so many rows."""
NEGLIGIBLE_GAIN = 1e-12
"""A bucket that adds no more groupability than this is not picked."""


class Snippet(NamedTuple):
    """Consecutive lines of a root in a row."""

    row: int
    """The row's index among those that are grouped."""
    root: Root
    lines: range
    """Indices into the root's lines."""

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
"""At most one snippet for each row, by the row's index. The text of the first stands for them all."""


def groupability(group: Snippets) -> float:
    """Rate a group from 0 to 1. It is worth more the longer its snippets are, and the more there are."""
    lines = fmean([len(snippet.lines) for snippet in group])
    for_length = 1 - math.exp(-lines / GROUPABILITY_SCALE)
    for_number = 1 - math.exp(-(len(group) - 1) / GROUPABILITY_SCALE)
    return for_length * for_number


def group_snippets(
    rows: Sequence[Sequence[Root]], similarity: float, pair_limit: int | None
) -> list[Snippets]:
    """Find groups of similar snippets in different rows.

    Args:
        rows: The code in each row.
        similarity: The least ratio, by difflib, at which two texts count as alike.
        pair_limit: Align only the first so many pairs of each kind of root. With None, each distinct text is
            aligned with its `NEIGHBOURS`.

    Returns:
        The groups, the most groupable first. Each has a row at most once, and no line is in two of them.
    """
    wholes = []
    for row, roots in enumerate(rows):
        for root in roots:
            wholes.append(Snippet(row, root, range(len(root.lines))))

    buckets = _fill_buckets(wholes, similarity, pair_limit)
    merged = _merge(buckets, similarity)
    # A snippet that is alone has nothing to be compared with.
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
    buckets: defaultdict[tuple[str, str, str], Bucket] = defaultdict(dict)
    for whole in wholes:
        _put(buckets[whole.root.kind, "full", whole.text], [whole], whole.lines)

    for left, right in _pairs(wholes, pair_limit):
        # All the snippets on one side have the same text, so the first of each stands for them.
        root = left[0].root
        matcher = matcher_of(right[0].root.lines)
        for text, left_lines, right_lines in _align(root.lines, matcher, alike):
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
    """Yield the pairs to align. Only roots of the same kind are paired."""
    for kind in dict.fromkeys(whole.root.kind for whole in wholes):
        of_kind = [whole for whole in wholes if whole.root.kind == kind]
        if limit:
            for left, right in islice(combinations(of_kind, 2), limit):
                yield [left], [right]
        else:
            yield from _neighbour_pairs(of_kind)


def _neighbour_pairs(wholes: Snippets) -> Iterator[tuple[Snippets, Snippets]]:
    """Pair each distinct text with those that follow it in sorted order. A side is all copies of its text."""
    by_text: defaultdict[str, Snippets] = defaultdict(list)
    for whole in wholes:
        by_text[whole.text].append(whole)

    copies = [by_text[text] for text in sorted(by_text)]
    for place, left in enumerate(copies):
        for right in copies[place + 1 : place + 1 + NEIGHBOURS]:
            yield left, right


def _align(
    left: Sequence[str], right: LineMatcher, alike: Callable[[str, str], bool]
) -> Iterator[tuple[str, range, range]]:
    """Yield the blocks of lines that are equal or alike: the longer text, and the lines on each side."""
    left_done = 0
    right_done = 0
    for i, j, size in right.blocks(left):
        # If both sides have lines before this equal block, they replace each other, and may be alike.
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
        self._later_with_line: defaultdict[str, _ByLength] = defaultdict(_ByLength)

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
        """Return the number of the first survivor that is like a text, of those that it is compared with."""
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
        survivor = survivors.first_like(text)
        if survivor is None:
            survivors.add(text)
            merged.append(bucket)
        else:
            for snippet in bucket.values():
                _put(merged[survivor], [snippet], snippet.lines)
    return merged


def _select(buckets: list[Snippets]) -> list[Snippets]:
    """Pick, again and again, the bucket that adds most to its snippets' best groupability."""
    scores = [groupability(bucket) for bucket in buckets]
    best: dict[Snippet, float] = {}  # The highest score of a picked bucket that has the snippet.

    def rank(number: int) -> tuple[float, int]:
        """Return a bucket's entry in the heap: the largest gain comes first, and the earliest on a tie."""
        gain = sum(max(0, scores[number] - best.get(snippet, 0)) for snippet in buckets[number])
        return -gain, number

    # A pick can only lower the others' gains. So only the bucket at the top needs its gain computed again.
    heap = sorted(rank(number) for number in range(len(buckets)))
    picked: list[Snippets] = []
    while heap and len(picked) < MAX_GROUPS:
        negative_gain, number = heap[0]
        current = rank(number)
        if current != heap[0]:
            heapq.heapreplace(heap, current)
            continue
        if -negative_gain <= NEGLIGIBLE_GAIN:
            break

        heapq.heappop(heap)
        picked.append(buckets[number])
        for snippet in buckets[number]:
            best[snippet] = max(best.get(snippet, 0), scores[number])
    return picked


def _without_overlaps(picked: list[Snippets]) -> list[Snippets]:
    """Drop each snippet that shares a line with a better one: of a more groupable bucket, or else longer."""
    scores = [groupability(bucket) for bucket in picked]

    def best_first(entry: tuple[int, Snippet]) -> tuple[float, int]:
        number, snippet = entry
        return -scores[number], -len(snippet.lines)

    entries = [(number, snippet) for number, bucket in enumerate(picked) for snippet in bucket]
    entries.sort(key=best_first)

    groups: list[Snippets] = [[] for _ in picked]
    taken: defaultdict[tuple[int, Root], set[int]] = defaultdict(set)
    for number, snippet in entries:
        lines = taken[snippet.row, snippet.root]
        if lines.isdisjoint(snippet.lines):
            lines.update(snippet.lines)
            groups[number].append(snippet)
    return groups
