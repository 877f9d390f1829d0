"""The lines of the head's batch script around its `srun`, which keep the supervisor beside the driver."""

import shlex
from pathlib import Path

FINISHED = 0
GIVEN_UP = 3
START_AGAIN = 75
"""The supervisor's exit statuses. With any other it has crashed or was killed, and is started again."""

MOST_BLIND_REQUEUES = 30
"""Without the supervisor no progress can be seen, so only the job's requeues in all are bounded."""

SKIP_STEP_IDS = (
    "for _ in $(seq $((${SLURM_RESTART_COUNT:-0} % 16))); do srun -N1 -n1 --cpu-bind=none true; done"
)
"""Runs empty steps, so that the real one gets an unused id.

Step ids start over after each requeue. The srun of an old attempt that wakes up on a lost node has SLURM
cancel the step with its id, and that would be the new attempt's.
"""


def at_exit(if_ended: str, if_requeued: str) -> list[str]:
    """Return the lines that run one of two shell commands when the script exits, even for a SIGTERM."""
    return [
        "at_exit() {",
        '    [ -z "$supervisor" ] || wait "$supervisor"  # It may be in the middle of a requeue.',
        "    # Either way the job is COMPLETING, but a requeue has been counted by now.",
        "    read -r restarts < <(squeue --noheader --jobs=$SLURM_JOB_ID --Format=restartcnt)",
        '    if [ "$restarts" = "${SLURM_RESTART_COUNT:-0}" ]; then',
        f"        {if_ended}",
        "    else",
        f"        {if_requeued}",
        "    fi",
        "}",
        "trap at_exit EXIT",
    ]


def before_srun() -> list[str]:
    """Return the lines that open a loop over attempts, and run what follows in the background."""
    return [
        "set +eu  # A site's setup may have set these, and statuses other than 0 are no errors here.",
        "for ((start = 0; ; start++)); do",
        "export RLVR_START=$start",
        "# This pipe gets srun's exit status, which is how the supervisor knows of its end.",
        "exec 3< <(",
    ]


def after_srun(python: str, folder: Path, *, requeues: bool) -> list[str]:
    """Return the lines that run the supervisor, do what it decides, and close the loop.

    Args:
        python: The shell command that stands for `python` in the job.
        folder: The launch's folder, `jobs/N/`.
        requeues: Whether the job is requeued if not even the supervisor can run on its node.
    """
    pauses = "0 1 10 30" if requeues else "0 0"
    last_resort = []
    if requeues:
        few_so_far = f'[ "${{SLURM_RESTART_COUNT:-0}}" -lt {MOST_BLIND_REQUEUES} ]'
        last_resort = [f"{few_so_far} && scontrol requeue $SLURM_JOB_ID"]
    return [
        "echo $?",
        ")",
        f"for pause in {pauses}; do",
        "    sleep $pause",
        f"    {python} -m rlvr.recovery.supervisor {shlex.quote(str(folder))} <&3 &",
        "    supervisor=$!",
        '    wait "$supervisor"',
        "    verdict=$?",
        "    case $verdict in",
        f"        {FINISHED} | {GIVEN_UP}) exit $verdict ;;",
        f"        {START_AGAIN}) continue 2 ;;",
        "    esac",
        "done",
        "# The supervisor cannot run, so this node may have lost the disk.",
        "read -r step_status <&3",
        '[ "$step_status" = 0 ] && exit 0',
        *last_resort,
        "exit 1",
        "done",
    ]
