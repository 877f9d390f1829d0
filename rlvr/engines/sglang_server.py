"""The command line and the environment of an SGLang server. This code runs on the server's node."""

import os
import sys
import tempfile
from dataclasses import dataclass

from rlvr.engines.server_job import LOOPBACK, Command, ServerJob, as_arguments

GPU_SHARE_FLAG = "gpu_share"
"""Our own flag, for a colocated server's share of each GPU. `sglang_main` turns it into SGLang's."""
LOAD_ROUTE = "/load_version"
"""Our own route, by which a server gets a version of the weights or an adapter."""

OUTSIDE_STATIC_BYTES = 2 * 2**30
"""Of a server's share, what is left for activations and CUDA graphs, which SGLang's fraction leaves out."""
LARGEST_FRACTION = 0.88

ENVIRONMENT = {
    # The log-probabilities must be those that were sampled from, so after the temperature.
    "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
    # `context_length` has a margin that no token reaches, which may lie beyond the model's context.
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
    # The client drops an idle connection first, and so never uses one that the server is closing.
    "SGLANG_TIMEOUT_KEEP_ALIVE": "3600",
    # SGLang would find its own address by way of a public one. A server never spans nodes, so the ports
    # that its processes use among themselves stay off the network.
    "SGLANG_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
OTHER_FRONT_ENDS = ("SGLANG_RUST_SERVER", "SGLANG_GRPC_PORT")
"""With these variables, SGLang would take requests that our guard never sees."""


@dataclass(frozen=True)
class SglangServer(ServerJob):
    """A job for submitit that runs one SGLang server."""

    def command(self, host: str, port: int) -> Command:
        """Return the command of `sglang_main`."""
        environment = {name: value for name, value in os.environ.items() if name not in OTHER_FRONT_ENDS}
        environment |= ENVIRONMENT
        if self.flags.get("device") == "cpu":
            environment["SGLANG_USE_CPU_ENGINE"] = "1"

        # Whatever the host, torch's rendezvous would listen on all interfaces. A file needs no port.
        descriptor, rendezvous = tempfile.mkstemp(prefix="rlvr-sglang-")
        os.close(descriptor)
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{rendezvous}"

        # SGLang's switches have no `--no-` form.
        flags = {flag: value for flag, value in self.flags.items() if value is not False}
        command = [sys.executable, "-m", "rlvr.engines.sglang_main", *as_arguments(flags)]
        command += as_arguments({"model_path": self.model, "host": host, "port": port})
        return Command(command, environment)


def static_fraction(share: float, total_bytes: int, used_bytes: int) -> float:
    """Return the `mem_fraction_static` with which a server keeps to a share of a whole GPU.

    SGLang's fraction is of the memory that is free when it starts. With the share itself for a fraction, a
    judge that starts beside the policy would get far less than the launch has counted on.
    """
    static_bytes = max(0, share * total_bytes - OUTSIDE_STATIC_BYTES)
    return round(min(static_bytes / (total_bytes - used_bytes), LARGEST_FRACTION), 3)
