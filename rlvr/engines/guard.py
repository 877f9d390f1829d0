"""Put every route of a server behind a secret.

vLLM's own `--api-key` leaves the control routes open. On a shared cluster, anyone who reached the port
could then pause the server or replace its weights. SGLang prints its own key in its log.
"""

import os
import secrets
from typing import Any

SECRET_VARIABLE = "RLVR_ENGINE_SECRET"
"""The environment variable with the secret. Other users could read it from a command line."""


class RequireSecret:
    """ASGI middleware that refuses any request without `Authorization: Bearer SECRET`."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[SECRET_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """Pass a request on to the server, or refuse it."""
        headers = dict(scope.get("headers", []))
        given = headers.get(b"authorization", b"")
        # A "lifespan" event is the web server's own start or shutdown, and no request.
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"This server needs its run's secret."})
