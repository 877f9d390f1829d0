"""Requests to Langfuse, each answered before the next.

The SDK's tracer cannot backdate spans, drops bursts and hides failures, so only its API client is used.
"""

import gzip
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, TypeVar

import httpx
from langfuse.api import LangfuseAPI
from langfuse.api.core import ApiError
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from rlvr.errors import RunError, first_line
from rlvr.tracking.config import LANGFUSE_KEYS

T = TypeVar("T")

CLOUD_URL = "https://cloud.langfuse.com"
TIMEOUT_SECONDS = 15
RATE_LIMIT_RETRIES = 5
MAX_RETRY_WAIT_SECONDS = 60

# The most for one request. Langfuse Cloud takes 5 MB of spans, and 1 MB of scores.
SPAN_BYTES = 3_000_000
SCORE_BYTES = 800_000
TRACES_PER_QUERY = 100  # Their ids go into the URL.
TRACES_PER_DELETE = 1000
SPANS_PER_PAGE = 1000

QUOTED_CHARACTERS = 200
"""The most that an error message quotes of what the server said."""
ADVICE_BY_STATUS = {
    401: "Check LANGFUSE_PUBLIC_KEY, LANGFUSE_SECRET_KEY and LANGFUSE_BASE_URL.",
    403: "Check the project's keys and its quota.",
    404: "Check LANGFUSE_BASE_URL, and that the server's version is at least 4.59.",
}


def batches(items: Iterable[T], size_of: Callable[[T], int], max_size: int) -> Iterator[list[T]]:
    """Cut items into lists whose sizes add up to at most `max_size`. A larger item goes alone."""
    batch = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > max_size:
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += size
    if batch:
        yield batch


class _RetryingClient(httpx.Client):
    """Waits out a rate limit. That alone is safe to retry: after a 429, the server has kept nothing."""

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """Send a request, and again after each 429, up to `RATE_LIMIT_RETRIES` times."""
        for attempt in range(RATE_LIMIT_RETRIES):
            response = super().send(request, **options)
            if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                return response
            retry_after = response.headers.get("retry-after", "")
            seconds = int(retry_after) if retry_after.isdecimal() else 2 ** (attempt + 1)
            time.sleep(min(seconds, MAX_RETRY_WAIT_SECONDS))
        return super().send(request, **options)


class Server:
    """A client for the Langfuse server and project that the environment's variables name."""

    def __init__(self) -> None:
        url = os.environ.get("LANGFUSE_BASE_URL") or os.environ.get("LANGFUSE_HOST") or CLOUD_URL
        self.url = url.rstrip("/")
        public_key, secret_key = (os.environ[name].strip() for name in LANGFUSE_KEYS)
        headers = {
            "x-langfuse-sdk-name": "python",
            "x-langfuse-sdk-version": version("langfuse"),
            "x-langfuse-ingestion-version": "4",
        }
        self._http = _RetryingClient(auth=(public_key, secret_key), headers=headers, timeout=TIMEOUT_SECONDS)
        self.api = LangfuseAPI(base_url=self.url, httpx_client=self._http, timeout=TIMEOUT_SECONDS)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a failed request in the block into a `RunError` that says what to check."""
        try:
            yield
        except ApiError as error:
            quote = f"It said: {str(error.body)[:QUOTED_CHARACTERS]!r}."
            advice = ADVICE_BY_STATUS.get(error.status_code or 0, quote)
            raise RunError(f"Langfuse at {self.url} answered {error.status_code}. {advice}") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RunError(
                f"Langfuse at {self.url} does not answer ({first_line(error)}). "
                "Check LANGFUSE_BASE_URL, and that this machine can reach it."
            ) from error

    @cached_property
    def project(self) -> Any:
        """The project that the keys belong to."""
        return self.api.projects.get().data[0]

    def send_spans(self, spans: Sequence[Span]) -> list[str]:
        """Send spans, and return the server's reasons if it rejected any."""
        reasons = []
        for batch in batches(spans, Span.ByteSize, SPAN_BYTES):
            reasons += self._export(batch)
        return reasons

    def send_scores(self, scores: Sequence[dict[str, Any]]) -> list[str]:
        """Send scores, and return the server's reasons if it rejected any."""
        reasons = []
        for batch in batches(scores, _bytes_in_list, SCORE_BYTES):
            response = self._post("scores", json=batch)
            if response.status_code == HTTPStatus.MULTI_STATUS:
                reasons += [error["message"] for error in response.json()["errors"]]
        return reasons

    def stored_spans(self, trace_ids: Sequence[str]) -> set[str]:
        """Return the ids of the spans that the server has of some traces."""
        span_ids = set()
        for batch in batches(trace_ids, lambda _: 1, TRACES_PER_QUERY):
            condition = {"type": "stringOptions", "column": "traceId", "operator": "any of", "value": batch}
            query = json.dumps([condition], separators=(",", ":"))
            cursor = None
            while True:
                page = self.api.observations.get_many(
                    filter=query, fields="core", limit=SPANS_PER_PAGE, cursor=cursor
                )
                span_ids |= {span.id for span in page.data}
                cursor = page.meta.cursor
                if not cursor:
                    break
        return span_ids

    def delete(self, trace_ids: Sequence[str]) -> None:
        """Delete traces, with their spans and scores."""
        for batch in batches(trace_ids, lambda _: 1, TRACES_PER_DELETE):
            self.api.trace.delete_multiple(trace_ids=batch)

    def _export(self, spans: Sequence[Span]) -> list[str]:
        """Send spans in one OTLP request, or in halves if a proxy finds that too large."""
        request = otlp.ExportTraceServiceRequest()
        scope = request.resource_spans.add().scope_spans.add(spans=spans).scope
        scope.name = "langfuse-sdk"
        scope.version = version("langfuse")
        body = gzip.compress(request.SerializeToString(), compresslevel=3)
        headers = {"content-type": "application/x-protobuf", "content-encoding": "gzip"}

        try:
            response = self._post("otel/v1/traces", content=body, headers=headers)
        except ApiError as error:
            if error.status_code != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise
            if len(spans) < 2:
                return ["a span is too large"]
            half = len(spans) // 2
            return self._export(spans[:half]) + self._export(spans[half:])
        return _rejections(response)

    def _post(self, route: str, **options: Any) -> httpx.Response:
        """Post to the public API. It is not retried after an unclear answer, which could double spans."""
        response = self._http.post(f"{self.url}/api/public/{route}", **options)
        if not response.is_success:
            raise ApiError(status_code=response.status_code, body=response.text)
        return response


def _bytes_in_list(value: object) -> int:
    """Return the bytes that a value takes in a JSON list, with its separator."""
    return len(json.dumps(value)) + len(", ")


def _rejections(response: httpx.Response) -> list[str]:
    """Return the reason if a successful OTLP response, in protobuf or JSON, reports rejected spans."""
    if "protobuf" in response.headers.get("content-type", ""):
        partial = otlp.ExportTraceServiceResponse.FromString(response.content).partial_success
        return [partial.error_message] if partial.rejected_spans else []

    if not response.content:
        return []
    partial = response.json().get("partialSuccess") or {}
    rejected_spans = int(partial.get("rejectedSpans", 0))  # OTLP's JSON writes a 64-bit number as text.
    return [partial.get("errorMessage", "")] if rejected_spans else []
