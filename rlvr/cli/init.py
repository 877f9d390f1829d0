"""`rlvr init`: look at this SLURM cluster, and write presets and a `user.yaml` for it.

Every file is shown before any is written, and nothing is written without the user's consent.
"""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from rlvr.cli.init_files import Change, preset_file, read_values, section, site_file, user_file
from rlvr.cluster import slurm
from rlvr.cluster.config import SlurmUserConfig, expand_path
from rlvr.cluster.site.accounts import Accounts, read_accounts
from rlvr.cluster.site.gpu_kinds import GpuKind
from rlvr.cluster.site.gpu_models import BEFORE_TURING, slug
from rlvr.cluster.site.presets import DEBUG_MINUTES, Preset, PresetChooser
from rlvr.cluster.site.scratch import is_writable_folder
from rlvr.cluster.site.survey import Cluster, Partition, read_cluster
from rlvr.config.template import shipped, user_config_folder
from rlvr.errors import RunError
from rlvr.launch.submit import rlvr_command


def init(
    yes: bool,
    account: str | None,
    partitions: Sequence[str],
    scratch: str | None,
    gpu_memory: Sequence[str],
) -> None:
    """Propose the files for this cluster, and write them if the user agrees.

    Args:
        yes: Write without asking.
        account: The only account to charge. Left out, the user's default, and others where that cannot go.
        partitions: The only partitions to use. Left out, all that are not hidden.
        scratch: The folder for runs and downloads. Left out, it is looked for.
        gpu_memory: Sizes that SLURM cannot tell, each as `GPU=GB`.
    """
    if not slurm.available():
        raise RunError(
            "There is no SLURM here. Run this on a cluster's login node, after `module load slurm` if the "
            "site needs that. On this machine, launches need no preset."
        )
    scratch_folder = _checked_scratch(scratch) if scratch else None
    user_path = user_config_folder() / "user.yaml"
    settings = [read_values(shipped("configs") / "user.yaml"), read_values(user_path)]

    notes: list[str] = []
    cluster = read_cluster(hidden=bool(partitions))
    accounts = _accounts(cluster, notes)
    user = _user(accounts, account, section(settings[0], "slurm") | section(settings[1], "slurm"), notes)

    chooser = PresetChooser(accounts, user, only_own_account=bool(account))
    presets = chooser.choose(_named_partitions(cluster, partitions))
    left_out = [f"Left out {name}: {reason}." for name, reason in chooser.left_out.items()]
    if not presets:
        reasons = left_out or ["It shows you no partition. Name a hidden one with --partition."]
        raise RunError("\n".join(["SLURM would take no job of yours here.", *notes, *reasons]))

    folder = user_config_folder() / "compute" / (slug(cluster.name) or "cluster")
    changes, sizes = _cluster_files(folder, presets, _stated_sizes(gpu_memory, presets), scratch_folder)
    first = f"{folder.name}/{min(presets, key=_as_default).name}"
    own_default = settings[1].get("compute") or settings[0].get("compute")
    changes.append(user_file(user_path, user, None if own_default else first))

    notes += _notes_on_gpus(presets, sizes) + _notes_on_files(folder, changes) + left_out
    if own_default and not str(own_default).startswith(f"{folder.name}/"):
        notes.append(f"Commands that name no preset still get your {own_default}.")

    changes = [change for change in changes if change.new != change.old]
    print(*changes, _table(folder, presets, sizes), "", *notes, sep="\n")
    _write(changes, yes)
    print(f"Try a preset with a short job:\n  {rlvr_command()} doctor compute={first} --job")


def _checked_scratch(scratch: str) -> Path:
    """Refuse a folder for runs that a launch would refuse later."""
    folder = expand_path(scratch)
    if not is_writable_folder(folder):
        raise RunError(f"--scratch: {folder} is no folder that you can write to. Make it, or name another.")
    if "%" in str(folder):
        raise RunError(f"--scratch: SLURM reads the % in {folder} as a pattern. Name another folder.")
    return folder


def _accounts(cluster: Cluster, notes: list[str]) -> Accounts:
    """Read the user's accounts, or note why they are unknown."""
    try:
        accounts = read_accounts(cluster)
        reason = "sacctmgr lists none"
    except RunError as error:
        accounts = Accounts()
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    if not accounts.associations:
        notes.append(
            f"Your accounts are unknown ({reason}), so only the partitions' limits were read. "
            "If the site wants an account, give it with --account."
        )
    return accounts


def _user(accounts: Accounts, named: str | None, own: dict[str, object], notes: list[str]) -> SlurmUserConfig:
    """Choose the account and the QOS for `user.yaml`. Its `own` stay, unless SLURM knows them to be wrong."""
    own_account, own_qos = (str(own[key]) if own.get(key) else None for key in ("account", "qos"))
    if not accounts.names:
        return SlurmUserConfig(account=named or own_account, qos=own_qos)

    if named and named.lower() not in accounts.names:
        raise RunError(f"--account: you have no account {named}. Choose from: {', '.join(accounts.names)}.")
    wishes = [named, own_account, os.environ.get("SBATCH_ACCOUNT"), accounts.default, accounts.names[0]]
    account = next(wish.lower() for wish in wishes if wish and wish.lower() in accounts.names)

    others = [name for name in accounts.names if name != account]
    if others and not named:
        notes.append(f"Your account is {account}. --account chooses another: {', '.join(others)}.")
    if own_account and own_account.lower() not in accounts.names:
        notes.append(f"You have no account {own_account} on this cluster, so user.yaml gets {account}.")

    qos = own_qos.lower() if own_qos else None
    if qos and qos not in accounts.qualities_of(account):
        notes.append(f"The account {account} has no QOS {own_qos}, so user.yaml loses it.")
        qos = None
    return SlurmUserConfig(account=account, qos=qos)


def _named_partitions(cluster: Cluster, names: Sequence[str]) -> list[Partition]:
    """Return the partitions that the user has named, or else all."""
    known = {partition.name: partition for partition in cluster.partitions}
    wanted = [name for listed in names for name in listed.split(",")]
    for name in wanted:
        if name not in known:
            raise RunError(f"--partition: there is no {name}. Choose from: {', '.join(known)}.")
    return [known[name] for name in dict.fromkeys(wanted or known)]


def _kinds(presets: Sequence[Preset]) -> list[GpuKind]:
    """Return the kinds of GPU that have presets."""
    return list({preset.kind.name: preset.kind for preset in presets if preset.kind}.values())


def _stated_sizes(arguments: Sequence[str], presets: Sequence[Preset]) -> dict[str, float]:
    """Read the arguments of `--gpu-memory`, and return the gigabytes by the name of their kind."""
    kinds = _kinds(presets)
    sizes = {}
    for argument in arguments:
        name, _, number = argument.rpartition("=")
        gb = float(number) if number.replace(".", "", 1).isdecimal() else 0.0
        if not name or not 0 < gb < math.inf:
            raise RunError(f"--gpu-memory: cannot read {argument!r}. Write GPU=GB, as in a100=80.")

        named = [kind for kind in kinds if kind.name == name] or [k for k in kinds if k.gpu_type == name]
        if len(named) != 1:
            choices = ", ".join(kind.name for kind in kinds) or "none"
            raise RunError(f"--gpu-memory: {name} is not one kind of GPU here. The kinds are: {choices}.")
        sizes[named[0].name] = int(gb) if gb.is_integer() else gb
    return sizes


def _cluster_files(
    folder: Path, presets: Sequence[Preset], stated: dict[str, float], scratch: Path | None
) -> tuple[list[Change], dict[str, float | None]]:
    """Propose `_site.yaml` and the presets. Also return the GPU memory that each preset ends up with."""
    kinds = _kinds(presets)
    gb_by_kind = {kind.name: stated.get(kind.name, kind.gpu.gb) for kind in kinds}

    # A size that is given by type also serves a replica on other GPUs than the head's.
    gb_by_type = {}
    for kind in kinds:
        gb = gb_by_kind[kind.name]
        is_only_one = sum(other.gpu_type == kind.gpu_type for other in kinds) == 1
        if kind.gpu_type and gb and is_only_one:
            gb_by_type[kind.gpu_type] = gb

    site = site_file(folder, gb_by_type, scratch)
    site_sizes = section(yaml.safe_load(site.new), "gpu_memory_gb")
    changes = [site]
    sizes = {}
    for preset in presets:
        site_gb = site_sizes.get(preset.compute.gpu_type or "")
        gb = (gb_by_kind[preset.kind.name] or site_gb) if preset.kind else None
        changes.append(preset_file(folder, preset, gb, site_gb))
        own_gb = yaml.safe_load(changes[-1].new).get("gpu_memory_gb")
        sizes[preset.name] = own_gb if isinstance(own_gb, int | float) else gb
    return changes, sizes


def _as_default(preset: Preset) -> tuple[float, ...]:
    """Order presets by their drawbacks as a first choice. One plentiful GPU is soonest free."""
    kind = preset.kind
    if kind is None:
        return (math.inf,)
    return (
        not preset.offer.access.is_sure,
        kind.gpu.model in BEFORE_TURING,
        kind.gpu.is_slice,
        preset.offer.minutes < DEBUG_MINUTES,
        "account" in preset.compute.sbatch,
        preset.offer.access.preemptible,
        preset.compute.gpus_per_node,
        -kind.total,
    )


def _table(folder: Path, presets: Sequence[Preset], sizes: dict[str, float | None]) -> str:
    """Lay out a line for each preset."""
    rows = [["preset", "partition", "GPU memory", "CPUs", "memory", "minutes at most", "also asks for"]]
    for preset in presets:
        compute = preset.compute
        gb = sizes[preset.name]
        gpu_memory = f"{gb:g} GB" if gb else "unknown"
        memory = f"{compute.memory_gb_per_gpu * compute.ranks_per_node} GB"
        options = [f"{key} {value}" for key, value in compute.sbatch.items() if value]
        rows.append(
            [
                f"{folder.name}/{preset.name}",
                compute.partition or "(the site's choice)",
                gpu_memory if preset.kind else "no GPU",
                str(compute.cpus_per_gpu * compute.ranks_per_node),
                "(the site's choice)" if "mem" in compute.sbatch else memory,
                f"{preset.offer.minutes:.0f}" if preset.offer.minutes < math.inf else "no limit",
                ", ".join(options),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _notes_on_gpus(presets: Sequence[Preset], sizes: dict[str, float | None]) -> list[str]:
    """Say what is unknown of each kind of GPU, and what it needs."""
    notes = []
    for kind in _kinds(presets):
        if any(preset.kind is kind and not sizes[preset.name] for preset in presets):
            sold_with = () if kind.gpu.is_slice else kind.gpu.sold_with
            sold = f" (it is sold with {' or '.join(map(str, sold_with))} GB)" if len(sold_with) > 1 else ""
            notes.append(
                f"The memory of {kind.name} is unknown{sold}, so launches on it are not checked for fit. "
                f"`doctor --job` measures it, and --gpu-memory {kind.name}=GB records it."
            )
        if kind.gpu.is_amd:
            notes.append(f"{kind.name} is AMD's, and needs ROCm builds of torch and vLLM: see docs/gpus.md.")
        if kind.gpu.model in BEFORE_TURING:
            notes.append(f"{kind.name} is too old for the CUDA 13 of our torch: see docs/gpus.md.")

    unsure = dict.fromkeys(
        each.offer.supply.partition.name for each in presets if not each.offer.access.is_sure
    )
    for name in unsure:
        notes.append(f"The partition {name} admits only some accounts or QOS. Check that you have one.")
    return notes


def _notes_on_files(folder: Path, changes: Sequence[Change]) -> list[str]:
    """Say where runs will go, and which of the user's files are not looked after."""
    scratch = yaml.safe_load(changes[0].new)["scratch"]
    if scratch:
        notes = [f"Runs and downloads go under {scratch}, which every node must see. --scratch changes it."]
    else:
        notes = [
            "No scratch folder was found, so runs go to ./runs. --scratch names one that every node sees."
        ]

    others = sorted(set(folder.glob("[!_]*.yaml")) - {change.path for change in changes})
    if others:
        notes.append(f"These presets stay as they are, unchecked: {', '.join(file.stem for file in others)}.")
    return notes


def _write(changes: Sequence[Change], yes: bool) -> None:
    """Write the files that were shown, once the user has agreed."""
    if not changes:
        print("\nThe files are up to date.")
        return

    files = "this file" if len(changes) == 1 else f"these {len(changes)} files"
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise RunError(f"Nothing was written, since there is no terminal to ask. --yes writes {files}.")
    if not yes and not _agrees(f"\nWrite {files}? [y/N] "):
        raise RunError("Nothing was written.")

    for change in changes:
        change.check_unchanged()
    for change in changes:
        change.write()
    print(f"\nWrote {files} in {user_config_folder()}.")


def _agrees(question: str) -> bool:
    """Ask a question on the terminal. Anything but yes is no."""
    try:
        return input(question).strip().lower() in ("y", "yes")
    except EOFError:
        return False
