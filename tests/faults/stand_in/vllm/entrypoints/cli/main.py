"""In place of `vllm serve`, which starts slowly on a CPU. It reads its weights, and answers at random."""

import asyncio
import random
import sys
from pathlib import Path

from aiohttp import web


def read_weights(folder, differences=()):
    for file in [Path(folder) / "model.safetensors", *map(Path, differences)]:
        assert file.read_bytes()


async def complete(request):
    body = await request.json()
    await asyncio.sleep(0.02 * body["max_tokens"])
    ids = random.choices(body["allowed_token_ids"] or range(40, 90), k=body["max_tokens"])
    choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-5.5] * len(ids)}, "finish_reason": "length"}
    return web.json_response({"choices": [choice]})


async def control(request):
    if request.path == "/update_weights":
        update = (await request.json())["update_info"]
        if not update["address"]:
            read_weights(update["folder"], [path for _, path, _ in update["differences"]])
    return web.json_response({"success": True, "results": [{}]})


if __name__ == "__main__":
    assert (Path(sys.argv[2]) / "config.json").read_bytes()
    if "dummy" not in sys.argv:
        read_weights(sys.argv[2])
    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.route("*", "/{route:.*}", control)])
    host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
    web.run_app(app, host=host, port=int(port))
