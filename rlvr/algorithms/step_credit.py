"""GiGPO and DiDPO: each turn has its episode's advantage, plus one from comparing like with like."""

import statistics
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from rlvr.algorithms.batch_group import BatchGroup, Row, Spans
from rlvr.algorithms.edits import Root, roots_of
from rlvr.algorithms.estimators import Discount, centered, discounted, standardised
from rlvr.algorithms.snippets import Snippet, group_snippets, groupability

PREVIEW_CHARACTERS = 120


def gigpo(
    cohort: BatchGroup,
    gamma: Discount = 0.95,
    weight: NonNegativeFloat = 1.0,
    std: bool = False,
    invalid_penalty: NonNegativeFloat = 0.1,
) -> None:
    """Compare the returns of the turns that start from the same state."""
    returns, clusters = _credit_episodes(cohort, gamma, std, invalid_penalty), defaultdict(list)
    for row in cohort.rows:
        clusters[row.anchor].append(row)
    for rows in clusters.values():
        for row, value in zip(rows, _relative([returns[r] for r in rows], std), strict=True):
            row.advantages += weight * value


def didpo(
    cohort: BatchGroup,
    spans: Spans,
    gamma: Discount = 0.95,
    weight: NonNegativeFloat = 1.0,
    std: bool = False,
    invalid_penalty: NonNegativeFloat = 0.1,
    similarity: Discount = 0.8,
    pair_limit: PositiveInt | None = None,
) -> None:
    """Compare the returns of the turns that wrote similar code, and credit the tokens of that code."""
    returns = _credit_episodes(cohort, gamma, std, invalid_penalty)
    roots = _new_roots(cohort)
    rows = cohort.rows
    if not pair_limit:  # An order by content, so that the order of arrival cannot matter.
        rows.sort(key=lambda row: ([root.key for root in roots[row]], returns[row], row.call.text))
    groups = group_snippets([roots[row] for row in rows], similarity, pair_limit)

    grouped_rows = {snippet.row for group in groups for snippet in group}
    free_tokens = {number: _FreeTokens(spans(rows[number].call)) for number in grouped_rows}
    for group in groups:
        values = _relative([returns[rows[snippet.row]] for snippet in group], std, statistics.pstdev)
        tokens = 0
        for snippet, value in zip(group, values, strict=True):
            covered = free_tokens[snippet.row].take(snippet)
            rows[snippet.row].advantages[covered] += weight * value
            tokens += len(covered)
        cohort.group.snippets.append(
            {
                "rows": len(group),
                "lines": statistics.fmean(len(snippet.spans) for snippet in group),
                "tokens": tokens,
                "groupability": groupability(group),
                "preview": group[0].text[:PREVIEW_CHARACTERS],
            }
        )


def _new_roots(cohort: BatchGroup) -> dict[Row, list[Root]]:
    """Return the code in each row, without what an earlier turn of its episode has written."""
    roots = {}
    for trajectory in cohort.trajectories:
        seen = set()
        for row in trajectory.rows:
            roots[row] = [root for root in roots_of(row.call.text) if root.key not in seen]
            seen.update(root.key for root in roots[row])
    return roots


class _FreeTokens:
    """A row's tokens that no snippet has taken. One that spans two snippets goes to the first that asks."""

    def __init__(self, spans: list[tuple[int, int]]) -> None:
        self._starts = [start for start, _ in spans]
        self._ends = [end for _, end in spans]
        self._free = np.ones(len(spans), bool)

    def take(self, snippet: Snippet) -> np.ndarray:
        """Return the indices of the free tokens that overlap a snippet's lines, and mark them as taken."""
        covered = np.zeros_like(self._free)
        for start, end in snippet.spans:
            covered[bisect_right(self._ends, start) : bisect_left(self._starts, end)] = True
        indices = np.flatnonzero(covered & self._free)
        self._free[indices] = False
        return indices


def _credit_episodes(cohort: BatchGroup, gamma: float, std: bool, penalty: float) -> dict[Row, float]:
    """Set each row's episode advantage, in which long episodes weigh more. Return each row's return."""
    scores, returns = [], {}
    for trajectory in cohort.trajectories:
        values = discounted([float(row.rewards.sum()) for row in trajectory.rows], gamma)
        for row, value in zip(trajectory.rows, values, strict=True):
            scores.append(trajectory.reward - penalty * (not row.valid))
            returns[row] = float(value) - penalty * (not row.valid)
    for row, value in zip(cohort.rows, _relative(scores, std), strict=True):
        row.advantages[:] = value
    return returns


def _relative(
    values: Sequence[float], std: bool, spread: Callable[[Sequence[float]], float] = statistics.stdev
) -> list[float]:
    """Compare values with their mean."""
    return standardised(values, spread) if std else centered(values)
