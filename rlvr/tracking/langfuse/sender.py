"""Bring a Langfuse project up to date with a run: each surviving step and episode once, and no lost one."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from langfuse import LangfuseOtelSpanAttributes as Key

from rlvr.errors import RunError
from rlvr.runs.directory import RunDirectory
from rlvr.tracking.config import TrackingConfig
from rlvr.tracking.langfuse.ledger import Entry, Ledger
from rlvr.tracking.langfuse.media import Media, MediaFile
from rlvr.tracking.langfuse.server import QUOTED_CHARACTERS, SPAN_BYTES, Server, batches
from rlvr.tracking.langfuse.spans import Trace, fitted
from rlvr.tracking.langfuse.traces import Record, add_episode, add_step
from rlvr.tracking.reading import Piece, pieces
from rlvr.tracking.records import EVAL_FILE, FILES, METRICS_FILE, TRAIN_FILE, is_sampled
from rlvr.tracking.stored_tasks import whole_task
from rlvr.tracking.timeline import TIMELINE
from rlvr.tracking.upload_state import locked_ledger, upload_id
from rlvr.types import digest

log = logging.getLogger(__name__)

SETTLE_SECONDS = 30
"""The server stores spans some time after it takes them. Until then, not finding them proves nothing."""


class LangfuseSender:
    """Sends one run directory to the Langfuse project of the environment. `sent` counts the traces."""

    unit = "traces"

    def __init__(self, directory: RunDirectory, config: TrackingConfig) -> None:
        self.sent = 0
        self._directory = directory
        self._sample_rate = config.sample_rate
        self._server = Server()
        self._upload: _Upload | None = None

    def send(self, *, over: bool) -> None:
        """Send all that is new. `over` makes no difference, since the traces of lost steps can be deleted."""
        with self._server.explained():
            # The server is asked first, so that an uploader that cannot reach it never holds the lock.
            address = (self._server.url, self._server.project.id)
            with locked_ledger(self._directory, "langfuse", address) as ledger_file:
                # Another ledger means that the directory now holds a new run.
                if not self._upload or self._upload.ledger.path != ledger_file:
                    ledger = Ledger(ledger_file)
                    self._upload = _Upload(self._directory, self._sample_rate, self._server, ledger)
                for count in self._upload.catch_up():
                    self.sent += count


class _Upload:
    """The upload of one run to one project. It is used only under the ledger's lock."""

    def __init__(self, directory: RunDirectory, sample_rate: float, server: Server, ledger: Ledger) -> None:
        self.ledger = ledger
        self._folder = directory.path
        self._sample_rate = sample_rate
        self._server = server
        self._media = Media(directory.path, server.api)
        self._session_id = upload_id(directory)
        self._config = directory.stored_config()

        self._phases_by_step: defaultdict[int | None, list[Record]] = defaultdict(list)
        self._timeline_bytes_read = 0
        self._dataset_ids: dict[str, str] = {}
        self._rejected: dict[str, str] = {}
        """The traces that the server has rejected, and why. Only a later upload tries them again."""

    def catch_up(self) -> Iterator[int]:
        """Delete what is lost, send what is new, and yield the number of traces in each batch."""
        self.ledger.refresh()
        self._delete_lost_traces()
        for file in FILES:
            for batch in batches(self._due_traces(file), Trace.span_bytes, SPAN_BYTES):
                yield self._deliver(batch)

        if self._rejected:
            reason = next(iter(self._rejected.values()))[:QUOTED_CHARACTERS]
            raise RunError(f"Langfuse rejected a part of {len(self._rejected)} traces: {reason!r}.")

    def _delete_lost_traces(self) -> None:
        """Delete the traces of the steps that a resume has dropped.

        A resume may cut the files while they are being checked. It cuts the metrics first, so they are
        checked last: a lost episode is then never found without its lost step.
        """
        while True:  # A file may also be cut just after its check.
            lost_by_file = {file: self.ledger.lost(self._folder, file) for file in reversed(FILES)}
            if not any(lost_by_file.values()):
                return
            for file in FILES:  # The metrics come first, and so tell which steps have survived.
                if lost_by_file[file]:
                    self._forget(file, lost_by_file[file])

    def _forget(self, file: str, lost: list[Entry]) -> None:
        """Take a file's lost entries out of the ledger, and delete the traces of those that are dropped."""
        # The episodes of a surviving step were not dropped: the user has cleared them away. Only the
        # last such step may be evaluated again.
        last_step = max((entry.step for entry in self.ledger.entries[METRICS_FILE].values()), default=0)
        first_dropped_step = {METRICS_FILE: 0, TRAIN_FILE: last_step + 1, EVAL_FILE: last_step}[file]
        dropped = [entry for entry in lost if entry.step >= first_dropped_step]
        self._server.delete([trace_id for entry in dropped for trace_id in entry.traces])
        self.ledger.note(cut=[file, lost[0].start], durable=True)

    def _due_traces(self, file: str) -> Iterator[Trace]:
        """Yield the traces of a records file that have yet to be sent."""
        for piece in self._due_pieces(file):
            for trace in self._enter(file, piece):
                if self._is_due(trace.id):
                    yield trace

    def _due_pieces(self, file: str) -> Iterator[Piece]:
        """Yield the pieces that were sent only in part or at a lower sample rate, and then the new ones."""
        path = self._folder / file
        entries = list(self.ledger.entries[file].values())
        for entry in entries:
            rate_has_risen = file == TRAIN_FILE and entry.sample_rate < self._sample_rate
            if rate_has_risen or any(map(self._is_due, entry.traces)):
                for piece in islice(pieces(path, entry.start), 1):
                    if piece.checksum == entry.checksum:  # A live run may have been resumed meanwhile.
                        yield piece

        first_new_byte = entries[-1].end if entries else 0
        yield from pieces(path, first_new_byte)

    def _is_due(self, trace_id: str) -> bool:
        """Tell whether a trace has yet to be sent."""
        return trace_id not in self.ledger.sent and trace_id not in self._rejected

    def _enter(self, file: str, piece: Piece) -> list[Trace]:
        """Turn a piece into traces, and note their ids in the ledger."""
        modified = (self._folder / file).stat().st_mtime
        entry = self.ledger.entries[file].get(piece.start)
        if entry is None:
            entry = Entry(
                file=file,
                start=piece.start,
                end=piece.end,
                checksum=piece.checksum,
                step=0,
                seed=secrets.token_hex(8),
                time=modified,
                sample_rate=0,
                traces=[],
            )
        entry.sample_rate = max(entry.sample_rate, self._sample_rate)

        traces = []
        for index, record in enumerate(piece.records()):
            entry.step = record["step"]
            if file == METRICS_FILE:
                traces.append(self._step_trace(entry, record))
            elif file == EVAL_FILE or is_sampled(entry.step, record["task_id"], entry.sample_rate):
                traces += self._episode_traces(entry, index, record)
        self.ledger.note(entry=vars(entry) | {"traces": [trace.id for trace in traces]})
        return traces

    def _step_trace(self, entry: Entry, line: Record) -> Trace:
        """Return the trace of a line of metrics, with the phases that the timeline has for its step."""
        for piece in pieces(self._folder / TIMELINE, self._timeline_bytes_read):
            self._timeline_bytes_read = piece.end
            for phase in piece.records():
                self._phases_by_step[phase.get("step")].append(phase)

        trace = Trace(entry.seed, "step", self._session_id, ["step"], entry.time)
        add_step(trace, line, self._phases_by_step[entry.step])
        return trace

    def _episode_traces(self, entry: Entry, index: int, group: Record) -> Iterator[Trace]:
        """Yield a trace for each episode of a group, which is the line at `index` of its piece."""
        group = group | {"task": whole_task(self._folder, group["task"])}
        model = (self._config.get("model") or {}).get("name")
        kind = "eval" if entry.file == EVAL_FILE else "train"
        experiment = self._experiment(group) if kind == "eval" else {}

        for number in range(len(group["episodes"])):
            trace = Trace(
                (entry.seed, index, number), f"{kind} episode", self._session_id, [kind], entry.time
            )
            if experiment:
                trace.shared |= experiment
                trace.shared[Key.EXPERIMENT_ITEM_ROOT_OBSERVATION_ID] = trace.span_id(0)
            add_episode(trace, self._with_media(group, number, trace), number, model)
            yield trace

    def _with_media(self, group: Record, number: int, trace: Trace) -> Record:
        """Copy a group so that one episode refers to its images as Langfuse does. Its trace is told which."""

        def referenced(holder: Record, key: str) -> Record:
            return holder | {key: self._media.referenced(holder.get(key), trace.media)}

        episodes = list(group["episodes"])
        episodes[number] = episodes[number] | {
            kind: [referenced(call, "messages") for call in episodes[number].get(kind, [])]
            for kind in ("calls", "judge_calls")
        }
        return group | {"task": referenced(group["task"], "prompt"), "episodes": episodes}

    def _experiment(self, group: Record) -> dict[str, str]:
        """Put an evaluated task in its data set, and return the attributes that link an episode to it."""
        dataset = self._dataset_name(group.get("set", ""))
        if dataset not in self._dataset_ids:
            self._dataset_ids[dataset] = self._server.api.datasets.create(name=dataset).id

        task = group["task"]
        item_id = digest(dataset, group["task_id"], task.get("reference"))[:32]
        if item_id not in self.ledger.sent:
            files: set[MediaFile] = set()
            prompt = self._media.referenced(task.get("prompt"), files)
            self._media.upload(files, dataset_id=self._dataset_ids[dataset], dataset_item_id=item_id)
            self._server.api.dataset_items.create(
                dataset_name=dataset,
                id=item_id,
                input=fitted(prompt),
                expected_output=fitted(task.get("reference")),
                metadata=fitted(task.get("metadata")),
            )
            self.ledger.note(sent=[item_id])

        return {
            Key.EXPERIMENT_ID: digest(self._session_id, dataset, group["step"])[:16],
            Key.EXPERIMENT_NAME: f"{self._session_id} step {group['step']}",
            Key.EXPERIMENT_DATASET_ID: self._dataset_ids[dataset],
            Key.EXPERIMENT_ITEM_ID: item_id,
        }

    def _dataset_name(self, set_name: str) -> str:
        """Name an evaluation set by its data's settings, so that runs on the same data share it."""
        eval_config = self._config.get("eval", {})
        named_sets = eval_config.get("sets", {})
        source = named_sets[set_name]["data"] if set_name in named_sets else self._config["data"]
        label = set_name or eval_config.get("split", "eval")
        return f"{label}-{digest(source)[:8]}"

    def _deliver(self, traces: list[Trace]) -> int:
        """Send the spans that the server lacks, then the scores, and return how many traces are complete."""
        trace_ids = [trace.id for trace in traces]
        for trace in traces:
            self._media.upload(trace.media, trace_id=trace.id)
        stored = self._already_stored(traces)
        self.ledger.attempt(trace_ids)

        spans = [span for trace in traces for span in trace.spans if span.span_id.hex() not in stored]
        scores = [score for trace in traces for score in trace.scores]
        rejections = self._server.send_spans(spans)
        rejections += self._server.send_scores(scores)
        if rejections:
            self._rejected |= dict.fromkeys(trace_ids, rejections[0])
            return 0

        self.ledger.note(sent=trace_ids)
        return len(trace_ids)

    def _already_stored(self, traces: list[Trace]) -> set[str]:
        """Return the ids of the spans that arrived in an earlier attempt, which got no clear answer."""
        unanswered = [trace for trace in traces if trace.id in self.ledger.tried]
        trace_ids = [trace.id for trace in unanswered]
        stored = self._server.stored_spans(trace_ids)
        if len(stored) >= sum(len(trace.spans) for trace in unanswered):
            return stored

        last_attempt = max(self.ledger.tried[trace_id] for trace_id in trace_ids)
        seconds_since = max(time.time() - last_attempt, 0)  # Another machine's clock may be ahead.
        wait = SETTLE_SECONDS - seconds_since
        if wait <= 0:
            return stored
        log.info(f"Waiting {wait:.0f} s to see what Langfuse kept of the last attempt.")
        time.sleep(wait)
        return self._server.stored_spans(trace_ids)
