"""Each tracker gets a run's curves, read back here from the files that its real library writes offline."""

import json
import struct
import sys
from collections import defaultdict

import pytest

from rlvr.launch import launch
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import owned
from rlvr.tracking.records import Records
from tests.launching import GRPO, arguments
from tests.tracking.recorded import new_run, set_state, upload, write_steps

HEADER_BYTES = 7
BLOCK_BYTES = 2**15


def tensorboard_points(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    return [("", tag, e.step, e.value) for tag in events.Tags()["scalars"] for e in events.Scalars(tag)]


def wandb_records(data):
    """Read LevelDB's log format, in which a record may be split over blocks."""
    offset = HEADER_BYTES  # The file's own header is as long as a record's.
    record = b""
    while offset + HEADER_BYTES <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        offset += HEADER_BYTES
        record += data[offset : offset + length]
        offset += length
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""
        left_in_block = -offset % BLOCK_BYTES
        if left_in_block < HEADER_BYTES:
            offset += left_in_block


def wandb_points(run):
    """Read what `wandb sync` would send."""
    from wandb.proto.wandb_internal_pb2 import Record

    rows = []
    for file in run.glob("uploads/wandb/offline-run-*/*.wandb"):
        records = defaultdict(list)
        for record in map(Record.FromString, wandb_records(file.read_bytes())):
            kind = record.WhichOneof("record_type")
            records[kind].append(getattr(record, kind))
        assert records["run"][0].project == "rlvr" and any(m.step_metric == "step" for m in records["metric"])
        for history in records["history"]:
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
            rows.append((history.step.num, records["run"][0].run_id, row))
    assert sorted(number for number, _, _ in rows) == list(range(len(rows)))

    points = []
    for _, run_id, row in rows:
        for key, value in row.items():
            if key != "step" and not key.startswith("_"):
                points.append((run_id, key, row["step"], value))
    return points


def swanlab_points(run):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    points = []
    for file in run.glob("uploads/swanlab/*/*.swanlab"):
        reader = DataStoreReader()
        reader.open(file)
        records = [Record.FromString(data) for data in reader]
        reader.close()
        scalars = [record.scalar for record in records if record.HasField("scalar")]
        points += [(records[0].start.id, s.key, s.step, s.value.number) for s in scalars]
    return points


POINT_READERS = {"tensorboard": tensorboard_points, "wandb": wandb_points, "swanlab": swanlab_points}
"""Each returns the run's id in the tracker, the metric, the step and the value of every point."""


def curves(name, run):
    points = POINT_READERS[name](run)
    assert len({point[0] for point in points}) <= 1
    found = defaultdict(list)
    for _, key, step, value in sorted(points):
        found[key].append((step, value))
    return found


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "swanlab"])
def test_a_resumed_run_continues_its_curves(name, tmp_path, trackers):
    can_clear = name == "tensorboard"  # The others cannot take a step back.
    run = tmp_path / "lr=1e-6,seed=0"
    records = new_run(run, trackers=[name])
    write_steps(records, [1, 2])
    saved = records.lengths()
    (run / "checkpoints" / "step-000002").mkdir(parents=True)
    write_steps(records, [3])
    with owned(RunDirectory(run)):
        set_state(run, "running")
        assert upload(run) == 0
    unsaved = [(3, 0)] if can_clear else []
    assert curves(name, run)["reward"] == [(1, 0), (2, 0), *unsaved]

    records = Records(run, saved)
    records.add_metrics(2, {"eval_accuracy": 0.5})  # evaluated after the resume
    write_steps(records, [3, 4], reward=1.0)
    assert upload(run) == upload(run) == 0  # It has been killed, so its unsaved steps go too.
    assert curves(name, run) == {
        "reward": [(1, 0), (2, 0), (3, 1), (4, 1)],
        "loss": [(step, step / 4) for step in range(1, 5)],
        "eval_accuracy": [(2, 0.5)],
    }

    write_steps(Records(run, saved), [3, 4, 5], reward=2.0)
    assert upload(run) == 0
    kept = 2 if can_clear else 1
    assert curves(name, run)["reward"] == [(1, 0), (2, 0), (3, kept), (4, kept), (5, 2)]


def test_a_missing_library_is_refused_at_launch(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "swanlab", None)
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", "tracking.trackers=[swanlab]")) == 1
    assert "uv sync --extra swanlab" in capsys.readouterr().err and not (tmp_path / "run").exists()
