"""A stand-in for vLLM's routes, for faults and scale. It counts up from the prompt's last token."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web

from benchmarks.simulated_gpu import Decoding, Gpu, Scheduler
from rlvr.cluster.heartbeat import Heartbeat
from rlvr.engines.weights import REFUSAL
from rlvr.training.weight_sync.reading import MismatchError


@dataclass
class StandIn:
    """A server and its job in one. A token's log-probability is minus the version that really sampled it."""

    heartbeat: Path
    gpu: Gpu | float
    """A number is the seconds for each token, however many calls there are."""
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
    _paused: bool = False
    _decodings: dict[Decoding, str] = field(default_factory=dict)
    """The requests in hand, with the names by which they can be aborted."""

    def __post_init__(self) -> None:
        self.scheduler = Scheduler(self.gpu if isinstance(self.gpu, Gpu) else Gpu(self.gpu))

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
        """Answer after the time that the tokens take, or at an abort with those so far."""
        body = await request.json()
        if self._paused or self.status != 200:
            return web.Response(status=503 if self._paused else self.status)
        if self.prompts is not None:
            self.prompts.append(body["prompt"][0])

        ids = self.reply(body)
        decoding = Decoding(len(body["prompt"]), len(ids))
        self._decodings[decoding] = f"cmpl-{body.get('request_id')}-0"
        if not self.stuck:
            self.scheduler.add(decoding)
        try:
            await decoding.ended.wait()
        finally:
            del self._decodings[decoding]
            if not decoding.ended.is_set():  # The caller has hung up.
                self.scheduler.abort([decoding])

        count = decoding.sampled
        reason = "length" if count == body["max_tokens"] else "stop"
        if count < len(ids):
            reason = "abort"
        logprobs = {"token_logprobs": [-float(self.version)] * count}
        return web.json_response(
            {"choices": [{"token_ids": ids[:count], "logprobs": logprobs, "finish_reason": reason}]}
        )

    async def _control(self, request: web.Request) -> web.Response:
        """Serve the other routes."""
        match request.path:
            case "/metrics":
                return web.Response(text=self._metrics())
            case "/pause":
                self._paused = True
                self.scheduler.abort(list(self._decodings))
            case "/resume":
                self._paused = False
            case "/abort_requests":
                names = set((await request.json())["request_ids"])
                self.scheduler.abort([each for each, name in self._decodings.items() if name in names])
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

    def _metrics(self) -> str:
        """Return the lines of vLLM's /metrics that the pool reads."""
        scheduler = self.scheduler
        scheduler.catch_up()
        values = {
            "generation_tokens_total": scheduler.generated,
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": scheduler.cached / scheduler.gpu.cache_tokens,
        }
        return "".join(f'vllm:{name}{{engine="0"}} {float(value)}\n' for name, value in values.items())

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
