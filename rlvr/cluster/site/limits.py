"""SLURM's limits on a job, from partitions, qualities of service (QOS) and associations."""

import math
import re
from dataclasses import dataclass, field

MEGABYTES = {"K": 2**-10, "M": 1, "": 1, "G": 2**10, "T": 2**20, "P": 2**30}
MINUTES = "minutes"
JOBS = "jobs"
"""These two are counted beside SLURM's own resources: `cpu`, `mem`, `node`, `gres/gpu` and the like."""


@dataclass(frozen=True)
class JobLimits:
    """Upper limits, each by the name of its setting and its resource, such as `("MaxTRES", "cpu")`."""

    values: dict[tuple[str, str], float] = field(default_factory=dict)

    @classmethod
    def parse(cls, settings: dict[str, str]) -> "JobLimits":
        """Read the limits among the columns of a row from `sacctmgr`. An empty column sets none."""
        values = {}
        for setting, text in settings.items():
            if not text or not setting.startswith(("Max", "Grp")):
                continue
            if "TRES" in setting:
                for resource, amount in parse_resources(text).items():
                    values[setting, resource] = amount
            elif setting == "MaxWall":
                values[setting, MINUTES] = parse_minutes(text)
            else:
                values[setting, JOBS] = parse_amount(text)
        return cls(values)

    def overridden_by(self, other: "JobLimits") -> "JobLimits":
        """Combine limits as SLURM does: where both have a setting, `other` wins, even if it allows more."""
        return JobLimits(self.values | other.values)

    def most(self, resource: str) -> float:
        """Return how much of a resource a job on one node may have. Memory is in megabytes."""
        amounts = [amount for (_, name), amount in self.values.items() if name == resource]
        return min(amounts, default=math.inf)


def parse_resources(text: str) -> dict[str, float]:
    """Read a list such as `cpu=32,mem=1.50T,gres/gpu:a100=2`."""
    pairs = [item.rpartition("=") for item in text.split(",") if item]
    return {name.lower(): parse_amount(amount) for name, _, amount in pairs}


def parse_amount(text: str) -> float:
    """Read a number, which may have a unit of memory. A word such as UNLIMITED is infinite."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", text)
    return float(match[1]) * MEGABYTES[match[2]] if match else math.inf


def parse_minutes(text: str) -> float:
    """Read a time as SLURM prints it, `[DAYS-]HOURS:MINUTES:SECONDS`. A word is infinite."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", text)
    if not match:
        return math.inf
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes
