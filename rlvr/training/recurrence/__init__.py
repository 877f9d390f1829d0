"""Recurrent layers over a token tree, in which each token goes on from its parent's state.

`tree` serves the two functions that `models/recurrence_hook.py` takes over: `convolution` and `delta_rule`.
Both only arrange the tokens. The arithmetic is left to the model's own kernels, which on a GPU are those of
causal-conv1d and flash-linear-attention, if they are installed.
"""
