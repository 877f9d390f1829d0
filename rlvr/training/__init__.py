"""The trainer: from samples to new weights.

One update goes through these modules in order. `trainer` sends it from the driver to a `worker`. `update`
fixes its mini-batches, and `passes` runs them in `micro_batches`. `packing` lays each of those out as a token
tree, on which the `scorer` runs the model. The `learner` then takes the optimizer step.

The other modules run that on several ranks (`ranks`, `rank_trainer`, `rank_job`, `messages`), or move the
trainer's state to the host (`offload`), to the disk (`checkpointer`) and to the engines (`weight_sync`).
For a mixture of experts, `routing` replays the sampler's experts and counts their load.
"""
