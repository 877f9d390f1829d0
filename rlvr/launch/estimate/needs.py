"""One demand on one resource, and how it compares with what there is. All sizes are in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

GIB = 2**30
COMFORTABLE = 0.9
"""Up to this share of a limit, a need fits. The rest is for fragmentation, and because a card that is sold
with 48 GB offers about 45 GiB."""
ROLE_NAMES = {"policy": "trainer", "cost_critic": "cost critic", "process": "process reward model"}

Resource = Literal["GPU memory", "host memory", "disk"]


@dataclass(frozen=True)
class Need:
    """The peak of a resource in one place, by its parts."""

    resource: Resource
    place: str
    """Reads on from the resource's name, as in "GPU memory in the update"."""
    parts: dict[str, int]
    doubtful: int = 0
    """So much of the total may never be needed: a guess, or what only the longest episodes take."""
    limit: int | None = None
    """What there is, if that is known."""
    limit_name: str = ""
    """Where the limit comes from."""
    fixes: tuple[str, ...] = ()
    """The keys that may make it fit, the least harmful first."""
    advice: str = ""
    """A way to make it fit that is no single key."""
    stage: int | None = field(default=None, compare=False)
    """In a run with several stages, the one that needs the most, counted from 1."""

    @property
    def total(self) -> int:
        """The sum of the parts."""
        return sum(self.parts.values())

    @property
    def least(self) -> int:
        """What the run cannot do without."""
        return self.total - self.doubtful

    @property
    def fits(self) -> bool:
        """Whether it leaves room to spare, or has no known limit."""
        return self.limit is None or self.total <= COMFORTABLE * self.limit

    @property
    def cannot_fit(self) -> bool:
        """Whether it is over its limit beyond doubt."""
        return self.limit is not None and self.least > self.limit

    @property
    def utilization(self) -> float:
        """The share of its limit that it takes, or 0 without a known limit."""
        if self.limit is None:
            return 0.0
        return self.total / max(1, self.limit)

    @property
    def where(self) -> str:
        """The place, and the stage if that matters."""
        return f"{self.place} (stage {self.stage})" if self.stage else self.place

    @property
    def outcome(self) -> str:
        """How it compares with its limit, in words."""
        if self.limit is None:
            return "not checked"

        if self.fits:
            verb = "fits"
        elif self.cannot_fit:
            verb = "DOES NOT FIT"
        else:
            verb = "may not fit"
        return f"{verb} in {gib(self.limit)} ({self.limit_name})"

    def breakdown(self) -> list[str]:
        """List the parts with their sizes in GiB, the largest first."""
        largest_first = sorted(self.parts.items(), key=lambda part: -part[1])
        entries = []
        for name, size in largest_first:
            if size >= GIB / 10:
                entries.append(f"{name} {size / GIB:.1f}")
            elif size:
                entries.append(f"{name} <0.1")
        return entries


def by_role(sizes: Mapping[str, int]) -> dict[str, int]:
    """Give the trainer's models the names that a user knows them by."""
    return {ROLE_NAMES.get(name, name): size for name, size in sizes.items()}


def gib(size: float) -> str:
    """Format a number of bytes in GiB."""
    return f"{size / GIB:.1f} GiB"
