"""Compare a reward's verdicts with the labels in the column `correct`, for `rlvr score`."""

import logging
from collections import defaultdict
from typing import Any

from rlvr.data.formats import as_text

log = logging.getLogger(__name__)

LABELS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(["false", "no", "0", "0.0"], False)
"""How a file may spell a label. A table holds it as text."""
PLACES_SHOWN = 3


class Agreement:
    """Counts how often a reward agrees with the labels, and in which direction it errs."""

    def __init__(self) -> None:
        self._places: dict[tuple[bool, bool], list[str]] = defaultdict(list)  # By label and verdict.
        self._ungraded = 0
        self._unreadable: list[str] = []

    def add(self, place: str, label: Any, verdict: bool | None) -> None:
        """Count a row, unless its label is empty. `verdict` is None if the reward gave none."""
        label = as_text(label)
        text = "" if label is None else str(label).strip().lower()
        if not text:
            return

        if text not in LABELS:
            self._unreadable.append(f"{place}: {label!r:.40}")
        elif verdict is None:
            self._ungraded += 1
        else:
            self._places[LABELS[text], verdict].append(place)

    def report(self) -> None:
        """Log the counts. Without labels, that is nothing."""
        true_accepts = self._places[True, True]
        true_rejects = self._places[False, False]
        false_accepts = self._places[False, True]
        false_rejects = self._places[True, False]

        right = len(true_accepts) + len(false_rejects)
        wrong = len(true_rejects) + len(false_accepts)
        if right or wrong:
            agreed = len(true_accepts) + len(true_rejects)
            log.info(f"Agreement: {_share(agreed, right + wrong, 'labelled rows')}.")
            log.info(f"False accepts: {_mistakes(false_accepts, wrong, 'wrong replies')}.")
            log.info(f"False rejects: {_mistakes(false_rejects, right, 'right replies')}.")

        if self._ungraded:
            log.warning(f"The agreement leaves out {self._ungraded} labelled rows that got no verdict.")
        if self._unreadable:
            # This is no error, since the column may mean something else to the reward.
            log.warning(
                f"The agreement leaves out {len(self._unreadable)} rows whose `correct` is neither true nor "
                f"false. The first is {self._unreadable[0]}"
            )


def _share(count: int, total: int, what: str) -> str:
    """Write such as "1 of 4 wrong replies (25.0%)"."""
    text = f"{count} of {total} {what}"
    return f"{text} ({count / total:.1%})" if total else text


def _mistakes(places: list[str], total: int, what: str) -> str:
    """Write the share of one kind of mistake, and where the first of them are."""
    text = _share(len(places), total, what)
    return f"{text}, first at {'; '.join(places[:PLACES_SHOWN])}" if places else text
