"""A run on the real SLURM, and an onlooker who checks its promises and never helps it."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rlvr.cluster.slurm import JobAttempt
from rlvr.runs.checkpoints import saved_steps
from rlvr.utils.files import read_json
from tests.cluster.rig import RIGS, logs, started
from tests.launching import GRPO, arguments, assert_whole_history, few_tasks, metrics, wait_for

DELAY = 2
HANG = 20
"""Every limit on silence. In real runs they are 3 and 10 minutes."""
PATIENCE = 600


def slow_disk(folder, delay):
    """Give the variables under which each node sees `folder/disk` as if over NFS."""
    (state := folder / "nfs").mkdir()
    variables = {"NFS_FOLDER": folder / "disk", "NFS_STATE": state, "NFS_DELAY": delay}
    variables["PYTHONPATH"] = RIGS / "site"
    return {name: str(value) for name, value in variables.items()}


@contextmanager
def subject(folder, model, judge, steps, *, nodes, staleness, nfs, real_vllm):
    """Launch on a cluster and a small disk of the run's own."""
    (disk := folder / "disk").mkdir(parents=True)
    tasks, brake = few_tasks(folder)
    options = [
        *tasks[:-1],
        f"reward={{_target_:sum,parts:{{own:{tasks[-1].removeprefix('reward=')},judged:judge}}}}",
        *f"compute=killarney/l40s_1x compute.nodes={nodes} compute.disk_delay_seconds={DELAY + 1}".split(),
        *f"requeue=on train.steps={steps} checkpoint.every=3 checkpoint.keep_last=2".split(),
        *f"rollout.colocate=false rollout.replicas=2 rollout.max_staleness={staleness}".split(),
        *f"judge.model={judge} judge.replicas=1 judge.max_new_tokens=4".split(),
        *(f"{section}.replica.gpu_type=any" for section in ("rollout", "judge")),
        *(f"{section}.vllm.hang_seconds={HANG * (1 + 2 * real_vllm)}" for section in ("rollout", "judge")),
        *(f"{section}.vllm.start_timeout={600 if real_vllm else 90}" for section in ("rollout", "judge")),
        f"compute.hang_seconds={HANG}",
    ]
    if not real_vllm:
        options.append("rollout.max_logprob_gap=1000")  # The stand-in makes its log-probabilities up.
    variables = slow_disk(folder, DELAY) if nfs else {}
    variables["STAND_IN_STRAGGLES"] = "1"
    stand_in = None if real_vllm else str(Path(__file__).with_name("stand_in"))
    paths = [stand_in, variables.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], check=True)
    try:
        with started("none") as cluster:
            command = arguments(model, disk / "run", *options)
            cluster.run(sys.executable, "-m", f"{GRPO}.launch", *command, **variables)
            yield Subject(cluster, disk / "run", steps, brake, variables)
    except BaseException:
        shutil.copytree(disk, folder / "kept", symlinks=True, ignore=shutil.ignore_patterns("ballast*"))
        raise
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


class Subject:
    def __init__(self, cluster, run, steps, brake, variables):
        self.cluster = cluster
        self.run = run
        self.steps = steps
        self.brake = brake
        self.variables = variables
        self.finished = False
        self.is_recovering = False
        self.safe = []
        """The lines of metrics that a checkpoint vouches for."""
        self.damaged = None
        """The step of a checkpoint that was spoiled, until the run has noticed."""
        self.step_ends = []
        """When each new step was first seen, and which attempt then owned the run."""
        self._metrics_size = 0
        self._newest_saved = 0

    def saved(self):
        return saved_steps(self.run / "checkpoints")

    def attempt(self):
        return JobAttempt(**read_json(self.run / ".owner")["life"])

    def check_nothing_saved_is_lost(self):
        """A line has its step's duration, so one that was done again differs."""
        saved = [step for step in self.saved() if step != self.damaged]
        lines = metrics(self.run)
        assert lines[: len(self.safe)] == self.safe, "steps from before the last checkpoint were lost"
        assert max(saved, default=0) >= len(self.safe), "the last checkpoint is gone"
        self.safe = lines[: max(saved, default=0)]

    def until(self, condition, interval=0.2):
        """Wait for a condition and return its value, or return None once the run has finished."""
        deadline = time.monotonic() + PATIENCE
        next_look_at_queue = time.monotonic() + 5
        while not self.finished:
            self._note_step_end()
            self._note_damage_found()
            result = condition()
            if result:
                return result
            assert time.monotonic() < deadline, f"it hangs\n{logs(self.run)[-3000:]}"
            if time.monotonic() > next_look_at_queue:
                next_look_at_queue = time.monotonic() + 5
                if not self.cluster.queue():
                    self._check_the_end()
            time.sleep(interval)
        return None

    def _note_step_end(self):
        with suppress(FileNotFoundError):
            size = (self.run / "metrics.jsonl").stat().st_size
            if size > self._metrics_size:
                self.step_ends.append((time.monotonic(), self.attempt()))
            self._metrics_size = size

    def _note_damage_found(self):
        """A spoiled checkpoint must go before a later one comes. The log may have no room to say so."""
        saved = self.saved() if self.damaged else []
        if self.damaged not in saved:
            self.damaged = None
        assert not self.damaged or saved[-1] == self.damaged, "the run has gone on from a damaged checkpoint"

    def _check_the_end(self):
        status = self.cluster.rlvr("status", self.run)
        assert f"{self.run}: finished" in status, f"it needs a person\n{status}"
        with suppress(AssertionError):
            wait_for(lambda: not self.cluster.processes(), 30, 0.2)
        left = self.cluster.processes()
        assert not left, [process.cmdline() for process in left]
        self.check_nothing_saved_is_lost()
        self.finished = True

    def go_on(self):
        """Wait until one attempt has finished three more steps, and saved a later one than ever."""
        known = len(self.step_ends)
        self._newest_saved = max([self._newest_saved, *self.saved()])

        def has_gone_on():
            new = [attempt for _, attempt in self.step_ends[known:]]
            has_saved = max(self.saved(), default=0) > self._newest_saved
            return has_saved and new.count(self.attempt()) >= 3

        return self.until(has_gone_on)

    def finish(self):
        self.brake.unlink()
        self.until(lambda: False)
        staleness = max(line["staleness_max"] for line in metrics(self.run))
        assert staleness <= 1 and (self.run / "final" / "model.safetensors").exists()
        assert_whole_history(self.run, self.steps, staleness)

    def processes(self, part):
        """Find the processes of the driver, the ranks, the engines or the judge, each with its node."""
        patterns = {
            "driver": f"submitit.core._submit {self.run}/logs/slurm",
            "rank": f"submitit.core._submit {self.run}/logs/trainer",
            "engine": f"vllm.entrypoints.cli.main serve {self.run}",
            "judge": f"vllm.entrypoints.cli.main serve {self.run.parents[2] / 'judge'}",
        }
        found = []
        for process in self.cluster.processes(patterns[part]):
            with suppress(psutil.Error, KeyError):
                variables = process.environ()
                first_node = part != "driver" or variables["SLURM_NODEID"] == "0"
                if "python" in process.name() and first_node and process.status() != psutil.STATUS_STOPPED:
                    found.append((process, variables["SLURMD_NODENAME"]))
        if not found:
            time.sleep(0.5)  # Looking is costly.
        return found
