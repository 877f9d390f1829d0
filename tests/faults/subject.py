"""A run on the real SLURM, and a user who does what its messages say and checks its promises."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rlvr.runs.checkpoints import saved_steps
from tests.cluster.rig import RIGS, logs, started
from tests.launching import GRPO, arguments, assert_whole_history, few_tasks, metrics, wait_for

STEPS, DELAY, HANG, PATIENCE = 100, 2, 12, 300
CLEAR = r"(The disk of \S+|A disk) is full|is damaged|The same command resumes it|attempts have ended without"


def slow_disk(folder, delay):
    """Give the variables under which each node sees `folder/disk` as if over NFS."""
    (state := folder / "nfs").mkdir()
    variables = {"NFS_FOLDER": folder / "disk", "NFS_STATE": state, "NFS_DELAY": delay}
    variables["PYTHONPATH"] = RIGS / "site"
    return {name: str(value) for name, value in variables.items()}


@contextmanager
def subject(folder, model, judge, *, nodes, staleness, nfs, real_vllm):
    """Launch on a cluster and a small disk of the run's own."""
    (disk := folder / "disk").mkdir(parents=True)
    tasks, brake = few_tasks(folder)
    options = [
        *tasks[:-1],
        f"reward={{_target_:sum,parts:{{own:{tasks[-1].removeprefix('reward=')},judged:judge}}}}",
        *f"compute=killarney/l40s_1x compute.nodes={nodes} compute.disk_delay_seconds={DELAY + 1}".split(),
        *f"requeue=on train.steps={STEPS} checkpoint.every=3 checkpoint.keep_last=2".split(),
        *f"rollout.colocate=false rollout.replicas=2 rollout.max_staleness={staleness}".split(),
        *f"judge.model={judge} judge.replicas=1 judge.max_new_tokens=4".split(),
        *(f"{section}.replica.gpu_type=any" for section in ("rollout", "judge")),
        *(f"{section}.vllm.hang_seconds={HANG * (1 + real_vllm)}" for section in ("rollout", "judge")),
        *(f"{section}.vllm.start_timeout={240 if real_vllm else 60}" for section in ("rollout", "judge")),
        f"compute.hang_seconds={HANG}",
    ]
    if not real_vllm:
        options.append("rollout.max_logprob_gap=1000")  # The stand-in makes its log-probabilities up.
    variables = slow_disk(folder, DELAY) if nfs else {}
    stand_in = None if real_vllm else str(Path(__file__).with_name("stand_in"))
    paths = [stand_in, variables.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], check=True)
    try:
        with started("none") as cluster:
            yield Subject(cluster, disk / "run", arguments(model, disk / "run", *options), brake, variables)
    except BaseException:
        shutil.copytree(disk, folder / "kept", symlinks=True, ignore=shutil.ignore_patterns("ballast"))
        raise
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


class Subject:
    def __init__(self, cluster, run, options, brake, variables):
        self.cluster, self.run, self.options, self.brake = cluster, run, options, brake
        self.variables = variables
        self.safe, self.messages, self.finished, self.damaged = [], [], False, None
        self.launch()

    def launch(self):
        """Run the same command. It may itself say what to mend."""
        try:
            self.cluster.run(sys.executable, "-m", f"{GRPO}.launch", *self.options, **self.variables)
        except AssertionError as refusal:
            self.obey(str(refusal))

    def obey(self, message):
        """Do what a message says."""
        known = re.search(CLEAR, message)
        assert known and "Traceback" not in message, message
        self.messages.append(message)
        self.ballast.unlink(missing_ok=True)
        if known[0] == "is damaged":
            shutil.rmtree(re.search(r"(/\S+) is damaged", message)[1])
            time.sleep(DELAY)
        self.launch()

    @property
    def ballast(self):
        return self.run.with_name("ballast")

    def saved(self):
        return saved_steps(self.run / "checkpoints")

    def lives(self):
        return logs(self.run).count("Starting with JobEnvironment")

    def check_nothing_saved_is_lost(self):
        """A line has its step's duration, so one that was done again differs."""
        saved, lines = [step for step in self.saved() if step != self.damaged], metrics(self.run)
        assert lines[: len(self.safe)] == self.safe, "steps from before the last checkpoint were lost"
        self.safe = lines[: saved[-1]] if saved else []

    def until(self, condition):
        """Wait for a condition, or for the run to finish. Launch it again whenever it stops."""
        deadline, look = time.monotonic() + PATIENCE, 0
        while not self.finished and not (result := condition()):
            assert time.monotonic() < deadline, f"it hangs\n{logs(self.run)[-3000:]}"
            if time.monotonic() > look:
                look = time.monotonic() + 1
                if not self.cluster.queue():
                    self.after_the_end()
            time.sleep(0.02)
        return None if self.finished else result

    def after_the_end(self):
        with suppress(AssertionError):
            wait_for(lambda: not self.cluster.processes(), 30, 0.2)
        assert not (left := self.cluster.processes()), [process.cmdline() for process in left]
        self.check_nothing_saved_is_lost()
        status = self.cluster.rlvr("status", self.run)
        self.finished = f"{self.run}: finished" in status
        if not self.finished:
            self.obey(status)

    def go_on(self):
        """Wait for two steps that are both new. With staleness, one may have been under way."""
        known = metrics(self.run)
        self.until(lambda: sum(line not in known for line in metrics(self.run)[-2:]) == 2 or time.sleep(0.2))

    def finish(self):
        self.brake.unlink()
        self.until(lambda: False)
        staleness = max(line["staleness_max"] for line in metrics(self.run))
        assert staleness <= 1 and (self.run / "final" / "model.safetensors").exists()
        assert_whole_history(self.run, STEPS, staleness)

    def processes(self, part):
        """Find the processes of the driver, the ranks, the engines or the judge."""
        patterns = {
            "driver": f"submitit.core._submit {self.run}/logs/slurm",
            "rank": f"submitit.core._submit {self.run}/logs/trainer",
            "engine": f"vllm.entrypoints.cli.main serve {self.run}",
            "judge": f"vllm.entrypoints.cli.main serve {self.run.parents[2] / 'judge'}",
        }
        found = []
        for process in self.cluster.processes(patterns[part]):
            with suppress(psutil.Error):
                first_node = part != "driver" or process.environ()["SLURM_NODEID"] == "0"
                if "python" in process.name() and first_node and process.status() != psutil.STATUS_STOPPED:
                    found.append(process)
        return found or time.sleep(0.3)
