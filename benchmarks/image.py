"""Build `containers/rlvr.def` without root, and run the README's cluster command from inside it, under SLURM.

    tests/rigs/vllm-cpu/run.sh uv run python -m benchmarks.image rlvr.sif

It needs what the tests marked `slurm`, `container` and `vllm` need, and fakeroot. An image that exists is
not built again. All of Python, torch and vLLM come from the image. The host adds only vLLM's kernels for a
CPU, and `OVERRIDES` shrinks the run to what a CPU can do.
"""

import argparse
import json
import os
import re
import resource
import shlex
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from rlvr.cluster.slurm import TIME_LIMIT_SIGNAL
from tests.cluster.rig import REPOSITORY, Cluster, job_id, logs, started
from tests.launching import metrics
from tests.tiny import SERVABLE, save_model

WRAPPER = REPOSITORY / "run_in_container.sh"
NOBODY = 65534
STEPS = 10
OVERRIDES = [
    "device=cpu",
    "precision=fp32",
    "rollout.engine=vllm",  # `auto` takes vLLM only on a GPU.
    "reward=rlvr.cli.doctor.coin_flip",  # A random model solves nothing, and would never change.
    "rollout.prompts_per_step=2",
    "rollout.max_new_tokens=8",
    "eval.limit=2",
    f"train.steps={STEPS}",
]

GPU_TOOLS = '''
"""Do all that Triton and NCCL do before they touch a GPU."""
import ctypes, os, subprocess, tempfile

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

for library in ("libibverbs.so.1", "libmlx5.so.1", "librdmacm.so.1", "libnuma.so.1"):
    ctypes.CDLL(library)


@triton.jit
def double(numbers):
    places = numbers + tl.arange(0, 16)
    tl.store(places, 2 * tl.load(places))


source = triton.compiler.ASTSource(double, {"numbers": "*fp32"})
assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]

# Triton links its launcher to the driver's library, which here is an empty one.
from triton.backends.nvidia import driver
from triton.runtime.build import _build

folder = tempfile.mkdtemp()
subprocess.run(["gcc", "-shared", "-xc", os.devnull, "-o", f"{folder}/libcuda.so.1"], check=True)
launcher = os.path.join(driver.dirname, "driver.c")
_build("cuda_utils", launcher, folder, [folder], driver.include_dirs, driver.libraries, [])
'''


def main() -> None:
    """Print one line of JSON. Anything that goes wrong raises."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image", type=Path)
    parser.add_argument("--compression", default="gzip", help="what follows mksquashfs -comp (default: gzip)")
    options = parser.parse_args()
    image = options.image.absolute()

    result: dict[str, object] = {}
    if not image.exists():
        result["build_cpu_seconds"] = round(build(image, options.compression))
    result["gib"] = round(image.stat().st_size / 2**30, 2)

    with tempfile.TemporaryDirectory() as folder, started("dbd") as cluster:
        result |= train(cluster, image, Path(folder))
    print(json.dumps(result))


def build(image: Path, compression: str) -> float:
    """Build the image, and return the CPU seconds that it took."""
    # In this namespace Apptainer sees an ordinary user without an entry in /etc/subuid, as on a cluster.
    command = ["unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}", "apptainer", "build", "--fakeroot"]
    command += [f"--mksquashfs-args=-comp {compression}", str(image), "containers/rlvr.def"]

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=REPOSITORY, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def train(cluster: Cluster, image: Path, folder: Path) -> dict[str, object]:
    """Follow the README inside the image, with one time limit on the way. Return what was seen."""
    kernels = find_spec("vllm_cpu_rig")
    assert kernels and kernels.origin, "Run this through tests/rigs/vllm-cpu/run.sh."
    rig = Path(kernels.origin).parent
    variables = {
        "RLVR_IMAGE": str(image),
        "RLVR_BINDS": f"{REPOSITORY},{rig.parent}",
        "PYTHONPATH": f"{REPOSITORY}{os.pathsep}{rig}",
        "XDG_CONFIG_HOME": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }

    def in_image(*command: str) -> str:
        return cluster.run(WRAPPER, *command, status=0, cwd=folder, **variables)

    (folder / "gpu_tools.py").write_text(GPU_TOOLS)
    in_image("python", "gpu_tools.py")

    model = save_model(folder / "model", "llama", **SERVABLE)
    rows = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(100)]
    (folder / "sums.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    own_files = [f"model.name={model}", "data.train=[sums.jsonl]", f"compute.scratch={folder}"]

    in_image("python", "-m", "rlvr", "new", "grpo", "mine")
    command = _readme_command()
    print(in_image(*command, *OVERRIDES, *own_files))
    (run,) = folder.glob("rlvr/runs/*")

    cluster.wait_for(lambda: len(metrics(run)) > 2, run)
    jobs = [
        process for process in cluster.processes(" submitit.core._submit ") if process.name() == "python3"
    ]
    assert jobs and all("APPTAINER_CONTAINER" in process.environ() for process in jobs)

    # The job must save, and then requeue itself with the host's scontrol from inside the image.
    cluster.run("scancel", f"--signal={TIME_LIMIT_SIGNAL:d}", job_id(run))
    cluster.finish(run)
    output = logs(run)
    assert output.count("Starting with JobEnvironment") == 2, output
    assert len(re.findall(r"(?m)^step +\d+/", output)) == STEPS, output  # None was trained twice.

    lines = [line for line in metrics(run) if "logprob_gap" in line]
    assert len(lines) == STEPS and (run / "final" / "model.safetensors").exists()
    return {
        "command": shlex.join(command),
        "steps": len(lines),
        "largest_logprob_gap": max(line["logprob_gap"] for line in lines),
        "vllm_starts": len(list(run.glob("logs/vllm/*_log.out"))),
    }


def _readme_command() -> list[str]:
    """Return the README's launch on a cluster, without its `uv run`."""
    readme = (REPOSITORY / "README.md").read_text()
    return shlex.split(re.findall(r"(?m)^uv run (python .*requeue=on.*)$", readme)[0], comments=True)


if __name__ == "__main__":
    main()
