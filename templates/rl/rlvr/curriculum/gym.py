"""Tasks from reasoning-gym's generators, which `uv sync --extra reasoning-gym` installs."""

import random
from collections.abc import Iterator
from dataclasses import asdict

try:
    from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode
    from reasoning_gym.factory import CURRICULA, create_curriculum, create_dataset
except ImportError as error:
    raise ImportError("it needs `uv sync --extra reasoning-gym`") from error

from rlvr import Task

AT_THE_LEVEL_ONLY = DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND)
"""By default, a level would include all the easier ones."""


def make_task(level: int, rng: random.Random, name: str) -> Task:
    """Make a task with the generator `name`, with each of its dials at `level` or else at its highest."""
    if name not in CURRICULA:
        raise ValueError(f"reasoning-gym has no levels for {name!r}. Choose from: {', '.join(CURRICULA)}")
    curriculum = create_curriculum(name)
    for dial in curriculum.attributes.values():
        curriculum.set_attr_level(dial.name, min(level, len(dial.levels) - 1))

    settings = curriculum.generate_configuration({"seed": rng.getrandbits(31)}, AT_THE_LEVEL_ONLY)
    entry = create_dataset(name, **asdict(settings))[0]
    if entry["answer"] is None:
        raise ValueError(f"{name} gives no reference answer. Choose another generator")
    return Task(entry["question"], reference=entry["answer"], metadata={"level": level})


def tasks(name: str, levels: int, count: int, skew: float = 0.0) -> Iterator[Task]:
    """Yield a fixed set in which each level's share is in proportion to `(level + 1) ** skew`."""
    rng = random.Random(0)
    shares = [(level + 1) ** skew for level in range(levels)]
    for level in rng.choices(range(levels), shares, k=count):
        yield make_task(level, rng, name)
