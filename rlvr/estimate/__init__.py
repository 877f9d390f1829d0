"""A run's memory and disk, by arithmetic on its settings and its models. Nothing here imports torch."""

from rlvr.estimate.old import estimate, estimate_judge
from rlvr.estimate.update import GPU_OVERHEAD, update_peak_bytes
from rlvr.training.shape import count_parameters

__all__ = ["GPU_OVERHEAD", "count_parameters", "estimate", "estimate_judge", "update_peak_bytes"]
