"""What goes into a test run, and what comes out of it."""

from collections.abc import Mapping
from dataclasses import dataclass

Changes = Mapping[str, bytes | None]
"""The files that differ from the start, by path, with None for those that are gone."""


@dataclass(frozen=True)
class Report:
    """The result of a test run. Only `share` depends on the held-back tests, and the agent never sees it."""

    share: float
    """The share of all the tests that pass, from 0 to 1."""
    shown_pass: bool
    """Whether all the shown tests pass."""
    shown_count: int
    """How many of the shown tests pass."""
    details: str
    """The first failure of a shown test, or their whole output."""

    @property
    def text(self) -> str:
        """What the agent reads."""
        return f"Passed {self.shown_count}. {self.details}".strip()
