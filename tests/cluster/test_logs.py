"""An error message quotes the part of a job's log that has the cause."""

import pytest

from rlvr.cluster.logs import log_tail
from rlvr.engines.pool_server import ENGINE_DEAD

CAUSE = "(EngineCore pid=7) ERROR [core.py:1] torch.OutOfMemoryError: CUDA out of memory.\n"
FAILED_CALL = (
    '(APIServer pid=6) ERROR [vllm_error.py:1]   File "serving.py", line 1, in _create_completion\n' * 100
    + "(APIServer pid=6) ERROR [vllm_error.py:1] vllm.v1.engine.exceptions.EngineDeadError: See above.\n"
)
ROUTINE = "(APIServer pid=6) INFO [loggers.py:1] Engine 000: Running: 3 reqs\n"


@pytest.mark.parametrize("calls", [0, 1, 1000])
def test_the_cause_of_an_engines_death_is_quoted_however_many_calls_then_fail(tmp_path, calls):
    log = tmp_path / "server.out"
    log.write_text("ValueError: a refusal of long ago\n" + ROUTINE * 10_000 + CAUSE + FAILED_CALL * calls)
    quoted = log_tail(log, until=ENGINE_DEAD)
    assert "CUDA out of memory" in quoted
    assert "long ago" not in quoted
    assert len(quoted.splitlines()) <= 15
