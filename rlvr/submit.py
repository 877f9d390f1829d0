"""Send a run to SLURM, or show what would be sent. Nothing here imports torch."""

import logging
import pickle
import shlex
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.environment import environment_changes
from rlvr.cluster.snapshot import own_code, take_snapshot
from rlvr.cluster.wrappers import SCRIPTS, image_of, in_container, venv_of, wrapped_python
from rlvr.config import Config
from rlvr.data.splits import load_splits
from rlvr.driver import HeadJob
from rlvr.errors import RunError, explained
from rlvr.estimate import estimate
from rlvr.plan import Plan, container_folders, directory_of, load_functions
from rlvr.runs.status import Status
from rlvr.template import Template, shipped
from rlvr.training.fetch import ModelFiles, fetch_model

log = logging.getLogger(__name__)


def submit(config: Config, template: Template, lane: str | None = None) -> None:
    """Pin a run's code, data and model, and queue it. Jobs that share a `lane` run one after another."""
    _submission(config, template, None, lane).check()  # before any download
    plan = Plan.make(config, template)
    with explained(plan.directory.path), plan.claim() as unfinished:
        if not unfinished:
            return
        submission, folder = _submission(config, template, plan.model, lane), _job_folder(config, template)
        folder.mkdir(0o700, parents=True)
        take_snapshot([*own_code(template.roots), *map(shipped, SCRIPTS.values())], folder / "code")
        submission.logs.mkdir(0o700, exist_ok=True)  # The script holds compute.setup.
        with (folder / "plan.pickle").open("wb") as file:
            pickle.dump(plan, file)
        environment_changes(folder / "environment.json", image_of(config.compute), venv_of(config.compute))
        job = submission.submit(HeadJob(folder, plan.directory.live))
        Status("queued", job=job).write(plan.directory)
    path = shlex.quote(str(plan.directory.path))
    rlvr = f"{shlex.quote(str(shipped(SCRIPTS['container'])))} python -m rlvr" if in_container() else "rlvr"
    log.info(
        f"Submitted job {job.id}. Run directory: {plan.directory.path}\n"
        f"  {rlvr} status {path}\n  tail -F {shlex.quote(job.log)}\n  {rlvr} stop {path}"
    )


def dry_run(config: Config, template: Template, lane: str | None = None) -> None:
    """Print the job's script and what it will need. No weights or data are downloaded, and no run is made."""
    load_functions(config, template)
    sources = [config.data.train, config.data.eval]
    if any(isinstance(source, dict) and "hub" in source for source in sources):
        log.info("Not checked: the data on the hub, which a real launch downloads.")
    else:
        load_splits(config.data, template.package)
    try:
        model = fetch_model(config.model, site=config.compute.model_folder, weights=False)
    except RunError as error:
        model = None
        log.warning(f"No estimate, and a real launch would stop here: {error}")
    log.info(f"Run directory: {directory_of(config, template).path}")
    if model:
        log.info(estimate(config, model))
    if config.compute.scheduler == "slurm":
        submission = _submission(config, template, model, lane)
        log.info(f"The one job, in which the backprop ranks and vLLM servers run:\n\n{submission.script()}")
        if slurm.available():
            try:
                submission.check()
                log.info("SLURM would accept it.")
            except RunError as error:
                log.warning(f"A real launch from here would stop: {error}")
    log.info("This was a dry run: nothing was started.")


def _job_folder(config: Config, template: Template) -> Path:
    """Name the folder for the next job's code and plan."""
    jobs = directory_of(config, template).path / "jobs"
    return jobs / str(max((int(path.name) for path in jobs.glob("[0-9]*")), default=0) + 1)


def _submission(
    config: Config, template: Template, model: ModelFiles | None, lane: str | None
) -> slurm.Submission:
    """Describe the batch job."""
    directory, code = directory_of(config, template), _job_folder(config, template) / "code"
    if "%" in str(directory.path):
        raise RunError(f"run.dir: SLURM reads the % in {directory.path} as a pattern. Choose another name.")
    options = slurm.sbatch_options(config.compute, config.user.slurm, lane or f"rlvr-{template.folder.name}")
    if lane:
        extra = options["additional_parameters"]
        extra["dependency"] = ",".join(filter(None, ["singleton", extra.get("dependency")]))
    # The snapshot comes first, and PYTHONSAFEPATH keeps the working folder from getting ahead of it.
    path = shlex.quote(str(code)) + '"${PYTHONPATH:+:$PYTHONPATH}"'
    path += "".join(f":{shlex.quote(str(root))}" for root in template.roots)
    options["setup"] = [
        *config.compute.setup,
        f"export PYTHONSAFEPATH=1 PYTHONPATH={path}",
        "export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1",
    ]
    python = wrapped_python("head", config.compute, code, container_folders(directory, template, model))
    assert python
    return slurm.Submission(options, python, directory.logs / "slurm")
