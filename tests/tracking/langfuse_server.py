"""A Langfuse on loopback. It reads the real wire format, and like the real one it keeps duplicate spans."""

import base64
import gzip
import json
import sys
import threading
from collections import defaultdict
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from langfuse import LangfuseOtelSpanAttributes as Key
from langfuse import api
from langfuse._client.constants import ObservationTypeLiteral
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic import TypeAdapter
from pydantic.alias_generators import to_snake

KEYS = {value for name, value in vars(Key).items() if name.isupper()}
TYPE = TypeAdapter(ObservationTypeLiteral)
PAGE_SIZE = 150
DATES = dict.fromkeys(("createdAt", "updatedAt"), "2026-01-01T00:00:00Z")


def checked(model, values):
    """Validate with one of the SDK's models, which would let unknown fields pass."""
    assert set(map(to_snake, values)) <= set(model.model_fields), values
    model.model_validate({to_snake(key): value for key, value in values.items()})
    return values


def strict_json(text):
    """Parse as a server on Postgres would: no NaN, NUL or lone surrogate."""
    value = json.loads(text)
    assert b"\\u0000" not in json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def decoded(span):
    assert len(span.trace_id) == 16 and len(span.span_id) == 8 and len(span.parent_span_id) in (0, 8)
    assert 1e18 < span.start_time_unix_nano <= span.end_time_unix_nano
    values = {}
    metadata = {}
    prefix = f"{Key.OBSERVATION_METADATA}."
    for pair in span.attributes:
        value = getattr(pair.value, pair.value.WhichOneof("value"))
        if pair.key.startswith(prefix):
            metadata[pair.key.removeprefix(prefix)] = strict_json(value)
        else:
            assert pair.key in KEYS, pair.key
            values[pair.key] = [v.string_value for v in value.values] if pair.key == Key.TRACE_TAGS else value
    return SimpleNamespace(
        id=span.span_id.hex(),
        trace=span.trace_id.hex(),
        parent=span.parent_span_id.hex(),
        name=span.name,
        type=TYPE.validate_python(values[Key.OBSERVATION_TYPE]).upper(),
        start=round(span.start_time_unix_nano / 1e9, 3),
        end=round(span.end_time_unix_nano / 1e9, 3),
        values=values,
        metadata=metadata,
    )


class Project:
    """What one pair of keys has stored. Each route returns a status and a body."""

    def __init__(self, name):
        self.name = name
        self.spans = []
        self.scores = {}
        self.datasets = {}
        self.items = {}
        self.media = {}

    def roots(self, name):
        return [s for s in self.spans if not s.parent and s.values[Key.TRACE_NAME] == name]

    def children(self, root):
        return [span for span in self.spans if span.parent == root.id and span.trace == root.trace]

    def scores_of(self, root):
        return {s["name"]: s["value"] for s in self.scores.values() if s["traceId"] == root.trace}

    def get_projects(self, request):
        project = {"id": self.name, "name": self.name, "organization": {"id": "o", "name": "o"}}
        return 200, checked(api.Projects, {"data": [project | {"metadata": {}}]})

    def post_traces(self, request):
        assert request.headers["content-type"] == "application/x-protobuf"
        assert request.headers["x-langfuse-ingestion-version"] == "4"
        body = gzip.decompress(request.body)
        assert len(body) < 5e6
        scopes = [s for r in ExportTraceServiceRequest.FromString(body).resource_spans for s in r.scope_spans]
        self.spans += [decoded(span) for scope in scopes for span in scope.spans]
        return 200, {}

    def delete_traces(self, request):
        ids = set(strict_json(request.body)["traceIds"])
        assert 0 < len(ids) <= 1000
        self.spans = [span for span in self.spans if span.trace not in ids]
        self.scores = {key: score for key, score in self.scores.items() if score["traceId"] not in ids}
        return 200, checked(api.DeleteTraceResponse, {"message": "deleted"})

    def post_scores(self, request):
        assert len(request.body) < 1e6
        for score in strict_json(request.body):
            assert isinstance(checked(api.CreateScoreRequest, score)["value"], float)
            self.scores[score["id"], score["name"], score["timestamp"]] = score
        return 202, {"message": "Accepted"}

    def post_datasets(self, request):
        name = strict_json(request.body)["name"]
        dataset = {"id": f"id-{name}", "name": name, "metadata": None, "projectId": self.name} | DATES
        return 200, self.datasets.setdefault(name, checked(api.Dataset, dataset))

    def post_dataset_items(self, request):
        assert len(request.body) < 4.5e6
        item = {"expectedOutput": None} | strict_json(request.body) | DATES
        item |= {
            "datasetId": self.datasets[item["datasetName"]]["id"],
            "status": "ACTIVE",
            "mediaReferences": [],
        }
        self.items[item["id"]] = checked(api.DatasetItem, item)
        return 200, item

    def post_media(self, request):
        wanted = strict_json(request.body)
        media_id = wanted["sha256Hash"].replace("+", "-").replace("/", "_")[:22]
        media = self.media.setdefault(media_id, wanted | {"owners": set()})
        media["owners"].add(wanted.get("traceId") or wanted["datasetItemId"])
        url = f"http://127.0.0.1:{request.server.server_port}/bucket/{media_id}"
        answer = {"mediaId": media_id, "uploadUrl": None if "uploadedAt" in media else url}
        return 200, checked(api.GetMediaUploadUrlResponse, answer)

    def put_file(self, request):
        media = self.media[request.name]
        assert "authorization" not in request.headers and len(request.body) == media["contentLength"]
        assert request.headers["x-amz-checksum-sha256"] == media["sha256Hash"]
        media["file"] = request.body
        return 200, {}

    def patch_media(self, request):
        self.media[request.name] |= strict_json(request.body)
        return 200, {}

    def get_observations(self, request):
        assert len(request.path) < 8000
        query = dict(parse_qsl(urlsplit(request.path).query))
        (among,) = json.loads(query["filter"])
        assert (among["type"], among["column"], among["operator"]) == ("stringOptions", "traceId", "any of")
        wanted = set(among["value"])
        found = [span for span in self.spans if span.trace in wanted]

        first = int(query.get("cursor", 0))
        end = first + PAGE_SIZE
        data = [
            {"id": s.id, "traceId": s.trace, "projectId": self.name, "type": s.type}
            | {"startTime": datetime.fromtimestamp(s.start, UTC).isoformat()}
            for s in found[first:end]
        ]
        return 200, {"data": data, "meta": {"cursor": str(end)} if end < len(found) else {}}


ROUTES = {
    ("GET", "projects"): Project.get_projects,
    ("POST", "otel/v1/traces"): Project.post_traces,
    ("DELETE", "traces"): Project.delete_traces,
    ("POST", "scores"): Project.post_scores,
    ("POST", "v2/datasets"): Project.post_datasets,
    ("POST", "dataset-items"): Project.post_dataset_items,
    ("GET", "v2/observations"): Project.get_observations,
    ("POST", "media"): Project.post_media,
    ("PATCH", "media"): Project.patch_media,
    ("PUT", "/bucket"): Project.put_file,
}


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        server = self.server
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        path = urlsplit(self.path).path.removeprefix("/api/public/")
        if self.command in ("PATCH", "PUT"):
            path, _, self.name = path.rpartition("/")
        route = ROUTES[self.command, path]
        public, secret = "pk-one", "sk-secret"  # The bucket's URLs are signed.
        if path != "/bucket":
            public, secret = base64.b64decode(self.headers["authorization"].split()[1]).decode().split(":")
        server.requests[route.__name__] += 1
        if secret != "sk-secret":
            answer = 401, {"message": "Invalid credentials"}
        else:
            project = server.projects.setdefault(public, Project(public))
            answer = server.intercept(route.__name__, lambda: route(project, self), self)
        if not answer:
            return  # This hangs up.

        status, value = answer
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("retry-after", "0")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = do_PATCH = do_PUT = handle_request

    def log_message(self, *_):
        pass


class Langfuse(ThreadingHTTPServer):
    """It refuses connections until `listen`, and is silent until `serve`. `intercept` wraps each route."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.server_bind()
        self.project = Project("pk-one")
        self.projects = {"pk-one": self.project}
        self.requests = defaultdict(int)
        self.errors = []
        self.intercept = lambda name, route, request: route()
        self.environment = {
            "LANGFUSE_PUBLIC_KEY": "pk-one",
            "LANGFUSE_SECRET_KEY": "sk-secret",
            "LANGFUSE_BASE_URL": f"http://127.0.0.1:{self.server_port}",
        }
        self._thread = threading.Thread(target=self.serve_forever, args=[0.02], daemon=True)

    def listen(self):
        self.server_activate()

    def serve(self):
        self.listen()
        self._thread.start()

    def handle_error(self, request, address):
        error = sys.exception()
        if not isinstance(error, ConnectionError):
            self.errors.append(error)

    def close(self):
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()
        for error in self.errors:
            raise error
