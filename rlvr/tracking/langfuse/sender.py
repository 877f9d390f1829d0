"""Bring a Langfuse project up to date with a run: each surviving step and episode once, and no lost one."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice

from langfuse import LangfuseOtelSpanAttributes as Key

from rlvr.errors import RunError
from rlvr.runs.directory import RunDirectory
from rlvr.tracking.config import TrackingConfig
from rlvr.tracking.langfuse.ledger import Entry, Ledger
from rlvr.tracking.langfuse.server import SPAN_BYTES, Server, batches
from rlvr.tracking.langfuse.spans import Trace, fitted
from rlvr.tracking.langfuse.traces import Record, add_episode, add_step
from rlvr.tracking.reading import Piece, pieces
from rlvr.tracking.records import FILES
from rlvr.tracking.stored_tasks import whole_task
from rlvr.tracking.timeline import TIMELINE
from rlvr.tracking.uploads import locked_ledger, upload_id
from rlvr.types import derive_seed, digest

log = logging.getLogger(__name__)

METRICS, TRAIN, EVAL = FILES
SETTLE_SECONDS = 30
"""The server stores spans some time after it takes them. Until then, not finding them proves nothing."""


class LangfuseSender:
    """Sends one run. `sent` counts the traces."""

    unit = "traces"

    def __init__(self, directory: RunDirectory, config: TrackingConfig) -> None:
        self._directory, self._rate, self._server, self.sent = directory, config.sample_rate, Server(), 0
        self._upload: _Upload | None = None

    def send(self, *, over: bool) -> None:
        """Send all that is new. The lock is taken only once the server has answered."""
        with self._server.explained():
            place = self._server.url, self._server.project.id
            with locked_ledger(self._directory, "langfuse", place) as file:
                if not self._upload or self._upload.ledger.path != file:  # The folder holds a new run.
                    self._upload = _Upload(self._directory, self._rate, self._server, Ledger(file))
                for count in self._upload.catch_up():
                    self.sent += count


class _Upload:
    """One run on its way to one project."""

    def __init__(self, directory: RunDirectory, rate: float, server: Server, ledger: Ledger) -> None:
        self._folder, self._rate, self._server, self.ledger = directory.path, rate, server, ledger
        self._session, self._config = upload_id(directory), directory.stored_config()
        self._timeline, self._timeline_read = defaultdict[int | None, list[Record]](list), 0
        self._datasets: dict[str, str] = {}
        self._rejected: dict[str, str] = {}
        """Traces that only a later upload will try again, and why."""

    def catch_up(self) -> Iterator[int]:
        """Take back what is lost, send what is new, and yield the number of traces in each batch."""
        self.ledger.refresh()
        self._take_back()
        for file in FILES:
            traces = chain.from_iterable(self._open(file, piece) for piece in self._unsent(file))
            for batch in batches(traces, lambda t: sum(span.ByteSize() for span in t.spans), SPAN_BYTES):
                yield self._deliver(batch)
        if self._rejected:
            reason = next(iter(self._rejected.values()))
            raise RunError(f"Langfuse rejected a part of {len(self._rejected)} traces: {reason[:200]!r}.")

    def _take_back(self) -> None:
        """Delete the traces of the steps that a resume has dropped."""
        for file in FILES:
            if lost := self.ledger.lost(self._folder, file):
                # The episodes of a surviving step were not dropped: the user has cleared them away.
                last = max((entry.step for entry in self.ledger.entries[METRICS].values()), default=0)
                first = {METRICS: 0, TRAIN: last + 1, EVAL: last}[file]
                self._server.delete([trace for e in lost if e.step >= first for trace in e.traces])
                self.ledger.note(cut=[file, lost[0].start], durable=True)

    def _unsent(self, file: str) -> Iterator[Piece]:
        """Yield the pieces that are unfinished or were sampled more thinly, and then the new ones."""
        entries = list(self.ledger.entries[file].values())
        for entry in entries:
            if any(map(self._is_due, entry.traces)) or (file == TRAIN and entry.sample_rate < self._rate):
                same = islice(pieces(self._folder / file, entry.start), 1)
                yield from (piece for piece in same if piece.checksum == entry.checksum)
        yield from pieces(self._folder / file, entries[-1].end if entries else 0)

    def _is_due(self, trace: str) -> bool:
        """Tell whether a trace has yet to be sent."""
        return trace not in self.ledger.sent and trace not in self._rejected

    def _open(self, file: str, piece: Piece) -> list[Trace]:
        """Enter a piece in the ledger, and return its traces that are due."""
        written = (self._folder / file).stat().st_mtime
        entry = self.ledger.entries[file].get(piece.start) or Entry(
            file, piece.start, piece.end, piece.checksum, 0, secrets.token_hex(8), written, 0, []
        )
        entry.sample_rate, traces = max(entry.sample_rate, self._rate), []
        for index, record in enumerate(piece.records()):
            entry.step = record["step"]
            traces += self._traces(entry, index, record)
        self.ledger.note(entry=vars(entry) | {"traces": [trace.id for trace in traces]})
        return [trace for trace in traces if self._is_due(trace.id)]

    def _traces(self, entry: Entry, index: int, record: Record) -> Iterator[Trace]:
        """Yield the trace of a step, or those of a group's episodes. A group is sampled whole."""
        if entry.file == METRICS:
            for piece in pieces(self._folder / TIMELINE, self._timeline_read):
                self._timeline_read = piece.end
                for phase in piece.records():
                    self._timeline[phase.get("step")].append(phase)
            trace = Trace(entry.seed, "step", self._session, ["step"], entry.time)
            add_step(trace, record, self._timeline[entry.step])
            yield trace
        elif entry.file == EVAL or derive_seed(entry.step, record["task_id"]) < entry.sample_rate * 2**60:
            record = record | {"task": whole_task(self._folder, record["task"])}
            kind, link = ("eval", self._experiment(record)) if entry.file == EVAL else ("train", {})
            for number in range(len(record["episodes"])):
                trace = Trace(
                    (entry.seed, index, number), f"{kind} episode", self._session, [kind], entry.time
                )
                trace.shared |= link and link | {Key.EXPERIMENT_ITEM_ROOT_OBSERVATION_ID: trace.span_id(0)}
                add_episode(trace, record, number, (self._config.get("model") or {}).get("name"))
                yield trace

    def _experiment(self, group: Record) -> dict[str, str]:
        """Put a group's task in its data set, and return the attributes that link an episode to it."""
        name, task, api = group.get("set", ""), group["task"], self._server.api
        section = self._config.get("eval", {})
        source = section["sets"][name]["data"] if name in section.get("sets", {}) else self._config["data"]
        dataset = (
            f"{name or section.get('split', 'eval')}-{digest(source)[:8]}"  # Runs on the same data share it.
        )
        if dataset not in self._datasets:
            self._datasets[dataset] = api.datasets.create(name=dataset).id
        if (item := digest(dataset, group["task_id"], task.get("reference"))[:32]) not in self.ledger.sent:
            prompt, reference, metadata = (fitted(task.get(k)) for k in ("prompt", "reference", "metadata"))
            api.dataset_items.create(
                dataset_name=dataset, id=item, input=prompt, expected_output=reference, metadata=metadata
            )
            self.ledger.note(sent=[item])
        return {
            Key.EXPERIMENT_ID: digest(self._session, dataset, group["step"])[:16],
            Key.EXPERIMENT_NAME: f"{self._session} step {group['step']}",
            Key.EXPERIMENT_DATASET_ID: self._datasets[dataset],
            Key.EXPERIMENT_ITEM_ID: item,
        }

    def _deliver(self, traces: list[Trace]) -> int:
        """Send the spans that the server lacks, then the scores, and return how many traces are whole."""
        ids, stored = [trace.id for trace in traces], self._stored(traces)
        self.ledger.attempt(ids)
        spans = [span for trace in traces for span in trace.spans if span.span_id.hex() not in stored]
        reasons = self._server.send_spans(spans)
        if reasons := reasons + self._server.send_scores([score for t in traces for score in t.scores]):
            self._rejected |= dict.fromkeys(ids, reasons[0])
            return 0
        self.ledger.note(sent=ids)
        return len(ids)

    def _stored(self, traces: list[Trace]) -> set[str]:
        """Find out which spans arrived in an attempt that got no clear answer."""
        unsure = {trace.id: trace for trace in traces if trace.id in self.ledger.tried}
        stored = self._server.stored_spans(list(unsure))
        if len(stored) < sum(len(trace.spans) for trace in unsure.values()):
            wait = min(max(self.ledger.tried[trace] for trace in unsure) - time.time(), 0) + SETTLE_SECONDS
            if wait > 0:
                log.info(f"Waiting {wait:.0f} s to see what Langfuse kept of the last attempt.")
                time.sleep(wait)
                return self._server.stored_spans(list(unsure))
        return stored
