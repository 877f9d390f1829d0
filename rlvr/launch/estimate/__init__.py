"""Estimate a run's memory and disk from its settings and its models' configs. Nothing here imports torch.

`workload` says what a run does. `gpu`, `host` and `disk` turn that into needs, with `update` and `servers`
for the two large consumers, and `limits` says what there is. `verdict` compares the two, and `fixes` looks
for overrides that fit. Each need has a sure part and a doubtful one, and only the sure part refuses a launch.
"""

from rlvr.launch.estimate.presets import Presets
from rlvr.launch.estimate.update import GPU_OVERHEAD, update_peak_bytes
from rlvr.launch.estimate.verdict import Estimate
from rlvr.models.shape import count_parameters

__all__ = ["GPU_OVERHEAD", "Estimate", "Presets", "count_parameters", "update_peak_bytes"]
