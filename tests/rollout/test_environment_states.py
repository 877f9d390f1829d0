"""Two turns have the same state exactly if the environment gave them the same."""

import asyncio

import numpy as np
import PIL.Image
import pytest
import torch

from rlvr import Turn
from rlvr.rollout.environment import _as_recorded

FORMS = {
    "array": np.copy,
    "picture": PIL.Image.fromarray,
    "tensor": torch.tensor,
    "nested": lambda frame: {"lives": 3, "frames": [frame.copy()]},
}


@pytest.mark.parametrize("form", FORMS)
def test_frames_are_compared_by_every_pixel(form):
    frame = np.zeros((64, 64, 3), np.uint8)
    other = frame.copy()
    other[32, 32] = 255

    turns = [Turn("go on", state=FORMS[form](each)) for each in (frame, frame, other)]
    first, again, changed = [asyncio.run(_as_recorded(turn)).state for turn in turns]
    assert first == again != changed
