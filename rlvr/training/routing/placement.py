"""Put the samples' recorded experts in the order in which a rank computes a micro-batch."""

from collections.abc import Sequence

import numpy as np

from rlvr.experts import Span, read_spans
from rlvr.types import Sample


def recorded_experts(
    samples: Sequence[Sample], paths: Sequence[np.ndarray], held: range
) -> tuple[np.ndarray, np.ndarray] | None:
    """Read the records of the tokens that this rank computes, each token once.

    Args:
        samples: The micro-batch.
        paths: For each sample, the ascending indices of its tokens in the whole row, as in a `Layout`.
        held: The part of that row that this rank computes.

    Returns:
        The experts, [held tokens, layers, top k], and whether each token has any, [held tokens]. None if
        no token has.
    """
    row_length = max(held.stop, *(path[-1] + 1 for path in paths))
    recorded = np.zeros(row_length, bool)
    spans: list[Span] = []
    destinations = []
    # The longest come first, so that a conversation's last call leaves nothing for its earlier ones.
    for index in sorted(range(len(paths)), key=lambda index: -len(paths[index])):
        experts = samples[index].experts
        path = paths[index][: len(experts)]
        if len(path) == 0 or recorded[path[-1]]:
            continue
        # What earlier paths have covered of this one is a prefix of it.
        first_new = np.count_nonzero(recorded[path])
        recorded[path] = True

        first_held, stop = path.searchsorted([held.start, held.stop])
        start = max(first_new, first_held)
        if start < stop:
            spans.append((experts, int(start), int(stop)))
            destinations.append(path[start:stop] - held.start)
    if not spans:
        return None

    arrays = read_spans(spans)
    dtype = np.uint8 if arrays[0].itemsize == 1 else np.int16  # torch can do little with vLLM's uint16.
    laid_out = np.zeros((len(held), *arrays[0].shape[1:]), dtype)
    for destination, array in zip(destinations, arrays, strict=True):
        laid_out[destination] = array
    return laid_out, recorded[held.start : held.stop]
