"""In place of `vllm serve`, which starts slowly on a CPU. It reads its weights, and answers at random.

With STAND_IN_STRAGGLES set, its first requests are slow, so that the router has time to measure it. One later
request is slower still, and the router should move it to another server.
"""

import asyncio
import os
import random
import sys
import time
from pathlib import Path

from aiohttp import web

# The seconds for each token.
USUAL_PACE = 0.02
FIRST_PACE = 0.45
STRAGGLERS_PACE = 1.5


def read_weights(folder, differences=()):
    for file in [Path(folder) / "model.safetensors", *map(Path, differences)]:
        assert file.read_bytes()


class Reply:
    def __init__(self, name, wanted, pace):
        self.name, self.wanted, self.pace = name, wanted, pace
        self.start = time.monotonic()
        self.aborted = asyncio.Event()

    @property
    def sampled(self):
        """With the fraction of a token, so that every reading shows progress."""
        return min(self.wanted, (time.monotonic() - self.start) / self.pace)


class Engine:
    def __init__(self, straggler=None):
        """`straggler` is the number of the request that straggles."""
        self.straggler = straggler
        self.requests = 0
        self.generated = 0
        self.replies = set()
        self.is_measured = False

    def app(self):
        app = web.Application()
        app.add_routes([web.post("/v1/completions", self.complete), web.get("/metrics", self.metrics)])
        app.add_routes([web.route("*", "/{route:.*}", self.control)])
        return app

    def next_pace(self):
        self.requests += 1
        if self.straggler and not self.generated:
            return FIRST_PACE
        # A lone server, such as the judge, is not measured, and has no other to move a request to.
        return STRAGGLERS_PACE if self.requests == self.straggler and self.is_measured else USUAL_PACE

    async def complete(self, request):
        body = await request.json()
        reply = Reply(f"cmpl-{body['request_id']}-0", body["max_tokens"], self.next_pace())
        self.replies.add(reply)
        try:
            await asyncio.wait_for(reply.aborted.wait(), reply.wanted * reply.pace)
            count, reason = int(reply.sampled), "abort"
        except TimeoutError:
            count, reason = reply.wanted, "length"
        finally:
            self.replies.remove(reply)
            self.generated += reply.sampled

        ids = random.choices(body["allowed_token_ids"] or range(40, 90), k=count)
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-5.5] * count}, "finish_reason": reason}
        return web.json_response({"choices": [choice]})

    async def metrics(self, _):
        self.is_measured = True
        values = {
            "generation_tokens_total": self.generated + sum(reply.sampled for reply in self.replies),
            "num_requests_running": len(self.replies),
            "num_requests_waiting": 0,
            "kv_cache_usage_perc": 0,
        }
        lines = [f'vllm:{name}{{engine="0"}} {float(value)}\n' for name, value in values.items()]
        return web.Response(text="".join(lines))

    async def control(self, request):
        if request.path == "/update_weights":
            update = (await request.json())["update_info"]
            if not update["address"]:
                read_weights(update["folder"], [path for _, path, _ in update["differences"]])
        elif request.path == "/abort_requests":
            names = (await request.json())["request_ids"]
            for reply in self.replies:
                if reply.name in names:
                    reply.aborted.set()
        elif request.path == "/pause":
            for reply in self.replies:
                reply.aborted.set()
        return web.json_response({"success": True, "results": [{}]})


if __name__ == "__main__":
    assert (Path(sys.argv[2]) / "config.json").read_bytes()
    if "dummy" not in sys.argv:
        read_weights(sys.argv[2])
    engine = Engine(random.randrange(9, 40) if os.environ.get("STAND_IN_STRAGGLES") else None)
    host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
    web.run_app(engine.app(), host=host, port=int(port))
