"""From chosen groups to the trainer's samples, as a step of the loop goes."""

from rlvr.algorithms.advantages import note_mean_advantages, samples_of
from rlvr.types import LIMITS


def estimated_samples(advantages, groups, spans=None, multiplier=None):
    advantages.estimate(groups, spans, multiplier)
    note_mean_advantages(groups)
    return samples_of(groups, LIMITS if advantages._config.mask_truncated else ())
