"""A real vLLM judge and a teacher, each in a job of its own, on a real SLURM."""

import pytest

from tests.cluster.rig import logs, stored_status
from tests.launching import metrics
from tests.tiny import SERVABLE, save_model

pytestmark = [pytest.mark.slurm, pytest.mark.vllm]


def test_a_queued_judge_is_waited_for_up_to_a_limit(cluster, tiny, tmp_path):
    run, judge = tmp_path / "run", save_model(tmp_path / "judge", **SERVABLE)
    options = ["reward=judge", f"judge.model={judge}", "judge.max_new_tokens=4", "judge.replicas=1"]
    options += ["judge.replica.gpu_type=a100", "judge.replica.sbatch.hold=true"]
    assert "It queues 1 of this judge job" in cluster.launch(tiny(), run, *options, "dry_run=true")
    cluster.launch(tiny(), run, *options, "judge.wait_minutes=0.1")
    cluster.finish(run, "failed")
    assert (
        "judge.wait_minutes=0.1" in stored_status(run)["detail"] and "JobHeld" in stored_status(run)["detail"]
    )

    cluster.launch(tiny(), run, *options)
    cluster.wait_for(lambda: logs(run).count("is queued; SLURM's reason: JobHeld") > 2, run)
    cluster.run("scontrol", "release", *cluster.replicas("PENDING"))
    cluster.finish(run)
    assert [line["unscored_episodes"] for line in metrics(run)[1:]] == [0] * 4
    assert len(list(run.glob("logs/judge/*_log.out"))) == 1


def test_a_teacher_has_a_job_of_its_own(cluster, tiny, tmp_path):
    run = tmp_path / "run"
    teacher = save_model(tmp_path / "teacher", **SERVABLE)
    options = [f"models.teacher={teacher}", "models.teacher.replicas=1", "rollout.max_prompt_tokens=200"]
    cluster.launch(tiny(), run, *options, "train.steps=2", "eval.limit=0", template="templates.distillation")
    cluster.finish(run)
    assert [line["teacher/kl"] > 0 for line in metrics(run)] == [True, True]
    assert len(list(run.glob("logs/teacher/*_log.out"))) == 1
