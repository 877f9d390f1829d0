"""The command line and the environment of `vllm serve`. This code runs on the server's node."""

import os
import sys
from dataclasses import dataclass

from rlvr.engines.guard import RequireSecret
from rlvr.engines.server_job import LOOPBACK, Command, ServerJob, as_arguments

TRANSFER_BACKEND = "rlvr"
"""The name under which `vllm_worker` registers its weight-transfer engine."""
WORKER_EXTENSION = "rlvr.engines.vllm_worker.WorkerExtension"
USER_EXTENSION_VARIABLE = "RLVR_WORKER_EXTENSION"
"""The environment variable that passes the user's own `worker_extension_cls` on to `vllm_worker`."""

ENVIRONMENT = {
    # Without these two, vLLM has no routes to pause, to sleep, or to load weights and adapters.
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # The client drops an idle connection first, and so never uses one that the server is closing.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    # The ports that vLLM's own processes use among themselves stay off the network.
    "VLLM_HOST_IP": LOOPBACK,
}


@dataclass(frozen=True)
class VllmServer(ServerJob):
    """A job for submitit that runs one vLLM server."""

    def command(self, host: str, port: int) -> Command:
        """Return the command of `vllm serve`."""
        environment = os.environ | ENVIRONMENT
        flags = dict(self.flags)
        if self.takes_updates:
            # vLLM takes one extension, so ours takes the place of the user's and inherits from it.
            environment[USER_EXTENSION_VARIABLE] = flags.get("worker_extension_cls") or ""
            flags["worker_extension_cls"] = WORKER_EXTENSION
        if self.disk_fallback:  # vLLM's slower way to reload asks less of a model than the direct one.
            environment.setdefault("VLLM_RELOAD_MODE", "layerwise")

        # These are not merged into `flags`, where they would replace a middleware of the user's.
        guard = f"{RequireSecret.__module__}.{RequireSecret.__name__}"
        network_flags = {"host": host, "port": port, "middleware": guard}

        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(self.model)]
        command += as_arguments(flags) + as_arguments(network_flags)
        return Command(command, environment)
