"""`sglang serve`, with our front process and our workers. It runs in SGLang's environment.

Each process of the server imports this module anew, so all that is slow to import is left to `main`.
"""

# SGLang is not in the environment that is type-checked.
# pyright: reportMissingImports=false

import argparse
import os
import threading
from functools import partial
from importlib.metadata import version

from rlvr.cluster.wrappers import SGLANG_VERSION
from rlvr.engines.sglang_server import static_fraction


def main() -> None:
    """Serve until killed."""
    found = version("sglang").partition("+")[0]
    if found != SGLANG_VERSION:  # A launch cannot look into every wrapper.
        raise SystemExit(f"This is SGLang {found}. Install sglang=={SGLANG_VERSION}.")

    from sglang.srt.entrypoints import engine, http_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    from rlvr.engines.sglang_front import Manager, prepare_app
    from rlvr.engines.sglang_worker import run_scheduler_process

    load_plugins()
    server_args = prepare_server_args(_sglang_arguments())
    server_args.resolve_once()
    prepare_app()
    try:
        http_server.launch_server(
            server_args,
            init_tokenizer_manager_func=partial(engine.init_tokenizer_manager, TokenizerManagerClass=Manager),
            run_scheduler_process_func=run_scheduler_process,
            run_detokenizer_process_func=_stand_by,
        )
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def _stand_by(*_: object) -> None:
    """Take the place of SGLang's detokenizer. Without a tokenizer it gets no work, but it must not end."""
    threading.Event().wait()


def _sglang_arguments() -> list[str]:
    """Return the command line for SGLang, with its own flag in place of our share of each GPU."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--gpu-share", type=float)
    ours, arguments = parser.parse_known_args()
    if ours.gpu_share is None:
        return arguments

    import torch

    # Neither call makes a CUDA context, which this process would keep through every sleep.
    total = torch.cuda.get_device_properties(0).total_memory
    used = max(torch.cuda.device_memory_used(gpu) for gpu in range(torch.cuda.device_count()))
    return [*arguments, "--mem-fraction-static", str(static_fraction(ours.gpu_share, total, used))]


if __name__ == "__main__":
    main()
