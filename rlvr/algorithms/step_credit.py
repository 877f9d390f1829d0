"""GiGPO and DiDPO, which give credit to single turns without a critic.

In both, a turn has its episode's advantage, plus one from comparing its return with those of similar turns:
turns from the same state in GiGPO, and turns that wrote similar code in DiDPO. A row is one turn.
"""

import statistics
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from rlvr.algorithms.batch_group import BatchGroup, Row, Spans
from rlvr.algorithms.edits import Root, roots_of
from rlvr.algorithms.estimators import Discount, centered, discounted, standardised
from rlvr.algorithms.snippets import Snippet, group_snippets, groupability

PREVIEW_CHARACTERS = 120


def gigpo(
    group: BatchGroup,
    gamma: Discount = 0.95,
    weight: NonNegativeFloat = 1.0,
    std: bool = False,
    invalid_penalty: NonNegativeFloat = 0.1,
) -> None:
    """Set GiGPO's advantages, which compare the returns of the turns that start from the same state.

    Args:
        group: The episodes of one task. Their rows' advantages are written in place.
        gamma: The discount for one turn.
        weight: The weight of a turn's own advantage, beside its episode's.
        std: Whether each comparison is divided by its standard deviation.
        invalid_penalty: What a turn loses if the environment found its action invalid.
    """
    returns = _credit_episodes(group, gamma, std, invalid_penalty)

    rows_by_state = defaultdict(list)
    for row in group.rows:
        rows_by_state[row.anchor].append(row)

    for rows in rows_by_state.values():
        advantages = _relative([returns[row] for row in rows], std)
        for row, advantage in zip(rows, advantages, strict=True):
            row.advantages += weight * advantage


def didpo(
    group: BatchGroup,
    spans: Spans,
    gamma: Discount = 0.95,
    weight: NonNegativeFloat = 1.0,
    std: bool = False,
    invalid_penalty: NonNegativeFloat = 0.1,
    similarity: Discount = 0.8,
    pair_limit: PositiveInt | None = None,
) -> None:
    """Set DiDPO's advantages, which compare the returns of the turns that wrote similar code.

    Only the tokens of that code get the result of the comparison.

    Args:
        group: The episodes of one task. Their rows' advantages are written in place.
        spans: Gives where each sampled token is in a call's text.
        gamma: The discount for one turn.
        weight: The weight of a snippet's own advantage, beside its episode's.
        std: Whether each comparison is divided by its standard deviation.
        invalid_penalty: What a turn loses if the environment found its action invalid.
        similarity: The least ratio, by difflib, at which two pieces of code count as alike.
        pair_limit: Align only the first so many pairs, as the authors' code does with 8.
    """
    returns = _credit_episodes(group, gamma, std, invalid_penalty)
    roots = _new_roots(group)

    def by_content(row: Row) -> tuple[Any, ...]:
        return [root.key for root in roots[row]], returns[row], row.call.text

    rows = group.rows
    if not pair_limit:
        rows.sort(key=by_content)  # The order in which episodes arrived then cannot matter.
    snippet_groups = group_snippets([roots[row] for row in rows], similarity, pair_limit)

    grouped_rows = {snippet.row for snippets in snippet_groups for snippet in snippets}
    free_tokens = {number: _FreeTokens(spans(rows[number].call)) for number in grouped_rows}
    for snippets in snippet_groups:
        advantages = _relative([returns[rows[snippet.row]] for snippet in snippets], std, statistics.pstdev)
        tokens = 0
        for snippet, advantage in zip(snippets, advantages, strict=True):
            covered = free_tokens[snippet.row].take(snippet)
            rows[snippet.row].advantages[covered] += weight * advantage
            tokens += len(covered)
        group.group.snippets.append(_summary(snippets, tokens))


def _summary(snippets: list[Snippet], tokens: int) -> dict[str, Any]:
    """Describe a group of similar snippets, which cover so many tokens, for the metrics and the report."""
    return {
        "rows": len(snippets),
        "lines": statistics.fmean(len(snippet.spans) for snippet in snippets),
        "tokens": tokens,
        "groupability": groupability(snippets),
        "preview": snippets[0].text[:PREVIEW_CHARACTERS],
    }


def _new_roots(group: BatchGroup) -> dict[Row, list[Root]]:
    """Return the code in each row, without what an earlier turn of its episode has written."""
    roots = {}
    for trajectory in group.trajectories:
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
            first = bisect_right(self._ends, start)
            stop = bisect_left(self._starts, end)
            covered[first:stop] = True

        indices = np.flatnonzero(covered & self._free)
        self._free[indices] = False
        return indices


def _credit_episodes(group: BatchGroup, gamma: float, std: bool, invalid_penalty: float) -> dict[Row, float]:
    """Set each row's advantages to that of its episode, and return each row's discounted return.

    The baseline is a mean over rows and not over episodes, so an episode of many turns weighs more in it.
    """
    scores = []
    returns = {}
    for trajectory in group.trajectories:
        turn_rewards = [float(row.rewards.sum()) for row in trajectory.rows]
        for row, turn_return in zip(trajectory.rows, discounted(turn_rewards, gamma), strict=True):
            penalty = 0.0 if row.valid else invalid_penalty
            scores.append(trajectory.reward - penalty)
            returns[row] = float(turn_return) - penalty

    for row, advantage in zip(group.rows, _relative(scores, std), strict=True):
        row.advantages[:] = advantage
    return returns


def _relative(
    values: Sequence[float], std: bool, spread: Callable[[Sequence[float]], float] = statistics.stdev
) -> list[float]:
    """Subtract the values' mean. With `std`, also divide by the standard deviation that `spread` gives."""
    return standardised(values, spread) if std else centered(values)
