"""A real three-node SLURM in namespaces of its own, and a user's commands on it."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.launching import GRPO, arguments, wait_for

REPOSITORY = Path(__file__).parents[2]
RIGS = REPOSITORY / "tests" / "rigs"


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def run(self, *command, status=0, cwd=REPOSITORY, **variables):
        """Run a command on the login node, and return all that it printed."""
        result = subprocess.run(
            [self.folder / "in", *map(str, command)],
            cwd=cwd,
            env=os.environ | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=600,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    def launch(self, model, folder, *overrides, template=GRPO, python=(sys.executable,), **options):
        if not any(override.startswith("compute=") for override in overrides):
            overrides = ("compute=killarney/l40s_1x", *overrides)
        return self.run(*python, "-m", f"{template}.launch", *arguments(model, folder, *overrides), **options)

    def rlvr(self, *command, **options):
        return self.run(sys.executable, "-m", "rlvr", *command, **options)

    def queue(self):
        return self.run("squeue", "-h", "-o", "%T").split()

    def replicas(self, state):
        """List the ids of the rollout jobs in a state."""
        rows = [line.split() for line in self.run("squeue", "-h", "-o", "%i %T %j %b").splitlines()]
        return [i for i, now, name, gpus in rows if now == state and "child" in name and "gpu" in gpus]

    def job_processes(self, job):
        """List a job's processes, its batch script included."""
        found = []
        for process in self.processes(""):
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("SLURM_JOB_ID") == job)
        return found

    def preempt(self, job):
        """Have a more important job take a job's node for a moment."""
        self.take(self.run("squeue", "-h", "-j", job, "-o", "%N").strip())

    def take(self, node):
        self.run("sbatch", "-W", "-p", "high", "-w", node, "--exclusive", "-o", "/dev/null", "--wrap", "true")

    def wait_for(self, condition, run):
        """Wait for something that a job must do before it ends."""
        polls = itertools.count(1)

        def is_over():
            # Asking SLURM costs far more than most conditions, and only cuts a failure short.
            return condition() or (next(polls) % 10 == 0 and not self.queue())

        wait_for(is_over, 500, 0.3)
        assert condition(), logs(run)

    def finish(self, run, state="finished"):
        """Wait for an empty queue, and check how the run ended and that it left no process."""
        wait_for(lambda: not self.queue(), 500, 1)
        assert stored_status(run)["state"] == state, logs(run)
        wait_for(lambda: not self.processes(), 20, 0.2)

    def processes(self, pattern="python"):
        """List the cluster's processes whose command line has a pattern."""
        everything = psutil.Process(int((self.folder / "ns.pid").read_text())).children(recursive=True)
        found = []
        for process in everything:
            try:
                command = " ".join(process.cmdline())
            except psutil.Error:
                continue
            if pattern in command or (pattern == "python" and "VLLM" in command):
                found.append(process)
        return found

    def is_as_new(self):
        """Tell whether no job, process or troubled node is left that another test could notice."""
        if self.queue() or self.processes() or self.processes("slurmstepd") or self.processes("srun"):
            return False
        return self.run("sinfo", "-h", "-p", "low", "-o", "%t:%D").strip() == "idle:3"


class SharedCluster:
    """A cluster that one test after another has to itself. It boots when a test first needs it.

    Nothing is repaired: after a test that leaves anything behind, the next one gets a new cluster.
    """

    def __init__(self, accounting):
        self._accounting = accounting
        self._cluster = None
        self._shutdown = ExitStack()

    @contextmanager
    def borrowed(self):
        if not self._cluster:
            self._cluster = self._shutdown.enter_context(started(self._accounting))
        reusable = False
        try:
            yield self._cluster
            reusable = self._cluster.is_as_new()
        finally:
            if not reusable:
                self.close()

    def close(self):
        self._cluster = None
        self._shutdown.close()


@contextmanager
def started(accounting, site=""):
    """Boot a cluster, with accounting ("dbd") or without ("none"). Its jobs all end with the block.

    `site` is a file that gives it other GPUs, partitions and accounts, as `up.sh` describes.
    """
    folder = Path(tempfile.mkdtemp(prefix="slurm-")) / "rig"  # short, for the database's socket
    variables = os.environ | {"D": str(folder), "ACCT": accounting, "TASKPLUGIN": "", "SITE": str(site)}
    try:
        subprocess.run([RIGS / "slurm" / "up.sh"], env=variables, check=True)
        yield Cluster(folder)
    finally:
        subprocess.run([RIGS / "slurm" / "down.sh"], env=variables, check=True)
        shutil.rmtree(folder.parent, ignore_errors=True)


def stored_status(run):
    return json.loads((run / "status.json").read_text())


def job_id(run):
    return stored_status(run)["job"]["id"]


def logs(run, kind="slurm"):
    return "\n".join(path.read_text() for path in sorted(run.glob(f"logs/{kind}/**/*_log.out")))
