"""A trace in Langfuse's wire format. Whatever a model wrote, every value is valid and of bounded size."""

import json
import math
import os
from datetime import UTC, datetime
from typing import Any

from langfuse import LangfuseOtelSpanAttributes as Key
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from rlvr.types import digest

VALUE_BYTES = 400_000
"""The most JSON for one attribute of a span."""
SHORTEST_CUT_CHARACTERS = 200
NAME_CHARACTERS = 200
SCORE_NAME_CHARACTERS = 150
COMMENT_CHARACTERS = 2000

# OpenTelemetry fixes the lengths of ids. These are in hexadecimal digits.
TRACE_ID_DIGITS = 32
SPAN_ID_DIGITS = 16


def fitted(value: Any) -> Any:
    """Copy a JSON value with its longest texts cut in the middle, until it fits in `VALUE_BYTES`."""
    characters = VALUE_BYTES // 2
    while True:
        cleaned = _clean(value, characters)
        text = json.dumps(cleaned, ensure_ascii=False)
        if len(text.encode()) <= VALUE_BYTES:
            return cleaned
        if characters <= SHORTEST_CUT_CHARACTERS:
            # It is large for its many parts and not for its long texts, so its JSON is cut as one text.
            return _clean(text, VALUE_BYTES // 8)
        characters //= 2


def _clean(value: Any, characters: int) -> Any:
    """Copy a JSON value without longer texts, and without NUL, lone surrogates, NaN or infinity.

    Protobuf, strict JSON or the server's database cannot hold those.
    """
    if isinstance(value, str):
        excess = len(value) - characters
        if excess > 0:
            head = value[: characters // 2]
            tail = value[-characters // 2 :]
            value = f"{head}\n[{excess} characters left out]\n{tail}"
        return value.encode(errors="replace").decode().replace("\0", "?")
    if isinstance(value, dict):
        return {_clean(key, characters): _clean(item, characters) for key, item in value.items()}
    if isinstance(value, list):
        return [_clean(item, characters) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def _attribute_text(value: Any, *, quoted: bool) -> str:
    """Write an attribute's value as the SDK does: as JSON, but a text as it is unless `quoted`."""
    value = fitted(value)
    if isinstance(value, str) and not quoted:
        return value
    return json.dumps(value, ensure_ascii=False)


class Trace:
    """The spans and scores of one trace. The first span is the root, and each of the others is its child.

    Args:
        seed: A JSON-like value from which all ids derive, so that building the trace again gives the same.
        name: The trace's name.
        session: The id of the Langfuse session, which stands for the run.
        tags: The trace's tags.
        time: The start of a span that has none.
    """

    def __init__(self, seed: object, name: str, session: str, tags: list[str], time: float) -> None:
        self.id = digest(seed)[:TRACE_ID_DIGITS]
        self.spans: list[Span] = []
        self.scores: list[dict[str, Any]] = []
        self.media: set[Any] = set()
        """The `MediaFile`s that its spans refer to."""
        self._tags = tags
        self._time = time
        self._environment = os.environ.get("LANGFUSE_TRACING_ENVIRONMENT") or None
        self.shared: dict[str, str | None] = {
            Key.TRACE_NAME: name,
            Key.TRACE_SESSION_ID: session,
            Key.ENVIRONMENT: self._environment,
        }
        """The attributes that every span carries."""

    def span_id(self, number: int) -> str:
        """Return the id of a span, by its place in the trace."""
        return digest(self.id, number)[:SPAN_ID_DIGITS]

    def span_bytes(self) -> int:
        """Return the size of all the spans on the wire, before compression."""
        return sum(span.ByteSize() for span in self.spans)

    def add(
        self, name: str, start: float, end: float, attributes: dict[str, Any], metadata: dict[str, Any]
    ) -> str:
        """Add a span, and return its id. An attribute or an item of metadata that is None is left out."""
        is_root = not self.spans
        start = start or self._time
        span = Span(
            trace_id=bytes.fromhex(self.id),
            span_id=bytes.fromhex(self.span_id(len(self.spans))),
            parent_span_id=b"" if is_root else self.spans[0].span_id,
            name=_clean(name, NAME_CHARACTERS),
            kind=Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=round(start * 1e9),
            end_time_unix_nano=round(max(start, end) * 1e9),
        )

        metadata_attributes = {
            f"{Key.OBSERVATION_METADATA}.{_clean(key, NAME_CHARACTERS)}": value
            for key, value in metadata.items()
        }
        for key, value in (self.shared | attributes | metadata_attributes).items():
            if value is not None:
                text = _attribute_text(value, quoted=key in metadata_attributes)
                span.attributes.add(key=key).value.string_value = text
        tags = span.attributes.add(key=Key.TRACE_TAGS).value.array_value.values
        for tag in self._tags:
            tags.add(string_value=tag)

        if is_root:
            span.attributes.add(key=Key.IS_APP_ROOT).value.bool_value = True
            self._time = start
        self.spans.append(span)
        return span.span_id.hex()

    def score(self, name: str, value: object, comment: str = "", span: str | None = None) -> None:
        """Add a score to the trace or to one of its spans, unless the value is no finite number."""
        if not isinstance(value, int | float) or not math.isfinite(value):
            return
        score = {
            # The server keeps one score for each id and time, so sending it again is harmless.
            "id": digest(self.id, name, span)[:32],
            "timestamp": datetime.fromtimestamp(self._time, UTC).isoformat(timespec="milliseconds"),
            "traceId": self.id,
            "observationId": span,
            "name": _clean(name, SCORE_NAME_CHARACTERS),
            "value": float(value),
            "dataType": "BOOLEAN" if isinstance(value, bool) else "NUMERIC",
            "comment": _clean(comment, COMMENT_CHARACTERS) or None,
            "environment": self._environment,
        }
        self.scores.append({key: item for key, item in score.items() if item is not None})
