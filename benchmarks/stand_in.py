"""A stand-in for vLLM's routes, for faults and scale. It counts up from the prompt's last token."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web

from rlvr.cluster.heartbeat import Heartbeat
from rlvr.engines.weights import REFUSAL
from rlvr.training.weight_sync.reading import MismatchError


@dataclass
class StandIn:
    """A server and its job in one. A token's log-probability is minus the version that really sampled it."""

    heartbeat: Path
    seconds_per_token: float
    version: int = 0
    running: bool = True
    waiting: str = ""
    log: Path = Path("nowhere")
    stuck: bool = False
    """Answer every route, and compute nothing."""
    status: int = 200
    """The answer to every request for tokens."""
    refusal: str = ""
    """Its reason to refuse all weights."""
    asleep: bool = False
    sleep_levels: list[int] = field(default_factory=list)
    prompts: list[int] | None = None
    """Give it a list, and it notes the first token of every prompt."""
    _paused: asyncio.Event = field(default_factory=asyncio.Event)
    _tokens: int = 0
    _active: int = 0

    async def serve(self, beat_seconds: float = 1) -> None:
        """Serve until killed."""
        app = web.Application()
        app.add_routes(
            [web.post("/v1/completions", self._complete), web.route("*", "/{r:.*}", self._control)]
        )
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.001)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            while self.running:
                self.beat(f"http://127.0.0.1:{runner.addresses[0][1]}")
                await asyncio.sleep(beat_seconds)
        finally:
            await runner.cleanup()

    def beat(self, url: str) -> None:
        """Write the heartbeat."""
        Heartbeat(0, url).write(self.heartbeat)

    def kill(self) -> None:
        """Stop serving."""
        self.running = False

    def reply(self, body: dict[str, Any]) -> list[int]:
        """Return the tokens for a request."""
        return list(range(first := body["prompt"][-1] + 1, first + body["max_tokens"]))

    def receive(self, update: dict[str, Any]) -> None:
        """Load the weights that `Weights.update_info` describes. This one only looks for their folder."""
        if self.refusal:
            raise MismatchError(self.refusal)
        Path(update["folder"]).stat()

    async def _complete(self, request: web.Request) -> web.Response:
        """Answer after the time that the tokens take, or at a pause with those so far."""
        body, start = await request.json(), time.monotonic()
        if self._paused.is_set() or self.status != 200:
            return web.Response(status=503 if self._paused.is_set() else self.status)
        if self.prompts is not None:
            self.prompts.append(body["prompt"][0])
        ids, self._active = self.reply(body), self._active + 1
        count, reason = len(ids), "length" if len(ids) == body["max_tokens"] else "stop"
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self.stuck else count * self.seconds_per_token):
                    await self._paused.wait()
                count, reason = min(count, int((time.monotonic() - start) / self.seconds_per_token)), "abort"
        finally:
            self._active -= 1
        logprobs = {"token_logprobs": [-float(self.version)] * count}
        return web.json_response(
            {"choices": [{"token_ids": ids[:count], "logprobs": logprobs, "finish_reason": reason}]}
        )

    async def _control(self, request: web.Request) -> web.Response:
        """Serve the other routes."""
        match request.path:
            case "/metrics":
                self._tokens += self._active * (not self.stuck)
                return web.Response(text=f'vllm:generation_tokens_total{{engine="0"}} {self._tokens}.0\n')
            case "/pause":
                self._paused.set()
            case "/resume":
                self._paused.clear()
            case "/sleep":
                self.asleep = True
                self.sleep_levels.append(int(request.query["level"]))
            case "/wake_up":
                self.asleep = False
            case "/update_weights":
                return await self._update((await request.json())["update_info"])
            case "/collective_rpc":
                arguments = (await request.json())["kwargs"]
                if "update_info" in arguments:  # an adapter
                    return await self._update(arguments["update_info"])
                return web.json_response({"results": [{}]})
        return web.json_response({"success": True, "is_sleeping": self.asleep})

    async def _update(self, update: dict[str, Any]) -> web.Response:
        """Take a version, or answer as a worker that cannot."""
        try:
            await asyncio.to_thread(self.receive, update)
        except MismatchError as reason:
            return web.Response(status=500, text=f"{REFUSAL}{reason}{REFUSAL}")
        except OSError:
            return web.Response(status=500)
        self.version = update["version"]
        return web.json_response({"results": [{}]})


def publish(folder: Path, version: int) -> Path:
    """Write weights that a stand-in can load."""
    (path := folder / f"v{version}").mkdir()
    (path / "model.safetensors").touch()
    return path
