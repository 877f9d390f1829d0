"""DiDPO's fast grouping, held against difflib and against the method's steps written out plainly."""

import random
from collections import defaultdict
from difflib import SequenceMatcher
from itertools import combinations

import pytest

from benchmarks.didpo import CASES, changed, even_spans, make_group, random_line, similar
from rlvr.algorithms import matching, snippets
from rlvr.algorithms.edits import roots_of
from rlvr.algorithms.matching import Likeness, LineMatcher, may_be_like
from rlvr.algorithms.snippets import Snippet, group_snippets, groupability
from rlvr.algorithms.step_credit import didpo


def ratio(a, b):
    return SequenceMatcher(None, a, b).ratio()


def random_lines(rng):
    """Return up to 20 lines, of which so few are distinct that there are many ties."""
    distinct = "abcdef"[: rng.randint(1, 6)]
    return rng.choices(distinct, k=rng.randint(0, 20))


def test_blocks_of_lines_are_difflibs():
    rng = random.Random(0)
    for _ in range(2000):
        a = random_lines(rng)
        b = random_lines(rng)
        expected = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
        assert LineMatcher(b).blocks(a) == [tuple(block) for block in expected]


def pairs_of_texts():
    """Short ones with many ties, and programs both shorter and longer than `AUTOJUNK_LENGTH`."""
    rng = random.Random(0)
    for _ in range(500):
        yield ["".join(rng.choices("ab\N{SNOWMAN}", k=rng.randint(1, 15))) for _ in range(2)]
    for _ in range(300):
        program = [random_line(rng) for _ in range(rng.randint(5, 30))]
        yield "\n".join(program), "\n".join(changed(program, rng.randint(0, 4), rng))
    yield "ab" * 150, "ab" * 149 + "b"  # Every character is frequent.


def test_likeness_has_difflibs_ratio_as_its_exact_threshold():
    for a, b in pairs_of_texts():
        exact = 1 if a == b else ratio(a, b)
        assert list(may_be_like(a, [b], exact)) == [0]
        assert Likeness(b, exact).has(a)
        assert a == b or not Likeness(b, exact + 1e-9).has(a)


def plain_groups(rows, similarity, pair_limit):
    """Take every step as docs/algorithms.md gives it, with every bucket compared with every survivor."""
    buckets = plain_buckets(rows, similarity, pair_limit)
    picked = plain_selection(plain_merge(buckets, similarity))
    groups = [group for group in plain_without_overlaps(picked) if len(group) > 1]
    return sorted(groups, key=groupability, reverse=True)


def alike(a, b, similarity):
    matcher = SequenceMatcher(None, a, b)
    return a == b or (matcher.quick_ratio() >= similarity and matcher.ratio() >= similarity)


def longest_of_each_row(bucket):
    by_row = defaultdict(list)
    for snippet in bucket:
        by_row[snippet.row].append(snippet)
    return [max(own, key=lambda snippet: len(snippet.lines)) for own in by_row.values()]


def plain_buckets(rows, similarity, pair_limit):
    wholes = [Snippet(row, root, range(len(root.lines))) for row, roots in enumerate(rows) for root in roots]
    buckets = defaultdict(list)
    for whole in wholes:
        buckets["full", whole.text].append(whole)

    if pair_limit:
        pairs = list(combinations([[whole] for whole in wholes], 2))[:pair_limit]
    else:
        copies = [buckets[key] for key in sorted(buckets)]
        pairs = [(a, b) for i, a in enumerate(copies) for b in copies[i + 1 : i + 17]]

    for left, right in pairs:
        matcher = SequenceMatcher(None, left[0].root.lines, right[0].root.lines, autojunk=False)
        for tag, left_start, left_end, right_start, right_end in matcher.get_opcodes():
            a = [whole._replace(lines=range(left_start, left_end)) for whole in left]
            b = [whole._replace(lines=range(right_start, right_end)) for whole in right]
            if tag == "equal" or (tag == "replace" and alike(a[0].text, b[0].text, similarity)):
                buckets["block", max(a[0].text, b[0].text, key=len)] += a + b
    return [longest_of_each_row(bucket) for bucket in buckets.values()]


def plain_merge(buckets, similarity):
    survivors = []
    for bucket in sorted(buckets, key=len, reverse=True):
        for survivor in survivors:
            if alike(bucket[0].text, survivor[0].text, similarity):
                survivor.extend(bucket)
                break
        else:
            survivors.append(bucket)
    return [bucket for bucket in map(longest_of_each_row, survivors) if len(bucket) > 1]


def plain_selection(candidates):
    best = defaultdict(float)

    def gain(bucket):
        return sum(max(0, groupability(bucket) - best[snippet]) for snippet in bucket)

    picked = []
    while candidates and len(picked) < 64:
        bucket = max(candidates, key=gain)
        if gain(bucket) <= 1e-12:
            break
        picked.append(bucket)
        for snippet in bucket:
            best[snippet] = max(best[snippet], groupability(bucket))
    return picked


def plain_without_overlaps(picked):
    def best_first(entry):
        number, snippet = entry
        return -groupability(picked[number]), -len(snippet.lines)

    groups = [[] for _ in picked]
    taken = set()
    entries = [(number, snippet) for number, bucket in enumerate(picked) for snippet in bucket]
    for number, snippet in sorted(entries, key=best_first):
        lines = {(snippet.row, line) for line in snippet.lines}
        if taken.isdisjoint(lines):
            taken |= lines
            groups[number].append(snippet)
    return groups


def rows_of(replies):
    return [roots_of(text) for texts in replies for text in texts]


@pytest.mark.parametrize(("similarity", "pair_limit"), [(0.8, None), (0.8, 8), (0.6, None), (1.0, None)])
@pytest.mark.parametrize("case", CASES)
def test_the_groups_are_those_of_the_plain_method(case, similarity, pair_limit):
    rows = rows_of(CASES[case](0, 7, 3, lines=10))
    groups = group_snippets(rows, similarity, pair_limit)
    assert groups == plain_groups(rows, similarity, pair_limit)
    assert groups or case == "all different"


@pytest.fixture
def tight_bounds(monkeypatch):
    """Small groups then reach the bounds, as large ones do."""
    monkeypatch.setattr(snippets, "NEIGHBOURS", 4)
    monkeypatch.setattr(snippets, "ALWAYS_COMPARED", 4)
    monkeypatch.setattr(snippets, "NEAREST_IN_LENGTH", 2)
    monkeypatch.setattr(snippets, "NEAREST_WITH_LINE", 1)


@pytest.mark.usefixtures("tight_bounds")
@pytest.mark.parametrize("case", CASES)
def test_four_times_the_episodes_take_at_most_five_times_the_work(case, monkeypatch):
    work = []

    def counted_candidates(text, others, least):
        work[-1] += len(others)
        return matching.may_be_like(text, others, least)

    def counted_put(bucket, added, lines, put=snippets._put):
        work[-1] += len(added)
        put(bucket, added, lines)

    monkeypatch.setattr(snippets, "may_be_like", counted_candidates)
    monkeypatch.setattr(snippets, "_put", counted_put)
    for episodes in (32, 128):
        work.append(0)
        group_snippets(rows_of(CASES[case](0, episodes, 3, lines=12)), 0.8, None)
    assert 0 < work[1] <= 5 * work[0]


@pytest.mark.usefixtures("tight_bounds")
def test_beyond_the_bounds_a_changed_copy_still_finds_its_original():
    rng = random.Random(0)
    programs = [[random_line(rng) for _ in range(6)] for _ in range(40)]
    survivors = snippets._Survivors(0.8)
    for program in programs:
        survivors.add("\n".join(program))
    for number, program in enumerate(programs):
        assert survivors.first_like("\n".join([*program, "print(best)"])) == number


@pytest.mark.usefixtures("tight_bounds")
def test_beyond_the_bounds_the_order_of_arrival_changes_no_advantage():
    replies = similar(0, 12, 3, solutions=3, lines=12)
    replies += replies[:4]  # The same code, with the same reward or another.
    results = []
    for seed in range(4):
        group = make_group(replies)
        random.Random(seed).shuffle(group.trajectories)
        didpo(group, even_spans)
        assert group.group.snippets
        group.trajectories.sort(key=lambda trajectory: trajectory.place)
        results.append(([row.advantages.tolist() for row in group.rows], group.group.snippets))
    assert all(result == results[0] for result in results)
