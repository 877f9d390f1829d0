"""Read a user's accounts and qualities of service (QOS) from `sacctmgr`, and what they allow in a partition.

SLURM accepts many jobs that are over a limit, and leaves them in the queue for ever. Even
`sbatch --test-only` passes them, so the limits have to be read.
"""

import getpass
from collections.abc import Sequence
from dataclasses import dataclass, field

from rlvr.cluster import slurm
from rlvr.cluster.site.limits import JOBS, MINUTES, JobLimits, parse_resources
from rlvr.cluster.site.survey import Cluster, Partition

SHARED_LIMITS = ["MaxWall", "MaxTRES", "MaxTRESPerNode", "GrpTRES", "GrpJobs", "GrpSubmit"]
ASSOCIATION_COLUMNS = ["Account", "Partition", "QOS", "DefaultQOS", *SHARED_LIMITS, "MaxJobs", "MaxSubmit"]
QOS_COLUMNS = [
    *["Name", "Flags", "Preempt", "MinTRES", *SHARED_LIMITS],
    *["MaxTRESPerUser", "MaxTRESPerAccount", "MaxJobsPerUser", "MaxSubmitJobsPerUser"],
]
PARENTS_ADMIT_SINCE = (23, 2)
"""From this release on, a partition that allows an account also allows those below it."""

Row = dict[str, str]


@dataclass(frozen=True)
class Access:
    """One way into a partition: the account and the QOS that pay, and what they allow there."""

    account: str | None
    """None if the user's accounts are unknown. SLURM then takes the default."""
    qos: str | None
    is_default_qos: bool
    """Whether a job of this account gets this QOS without naming it."""
    limits: JobLimits
    fewest_gpus: float = 0
    preemptible: bool = False
    is_sure: bool = True
    """False if the partition admits only some accounts, and it is unknown whether this is one."""


@dataclass(frozen=True)
class Accounts:
    """A user's associations on one cluster. It is empty where SLURM has no accounting, or does not tell."""

    associations: list[Row] = field(default_factory=list)
    default: str | None = None
    qualities: dict[str, Row] = field(default_factory=dict)
    """Every QOS of the cluster, by name."""
    account_rows: dict[str, Row] = field(default_factory=dict)
    """The user's accounts and all those above them, with the limits that their members share."""
    parents_admit: bool = False

    @property
    def names(self) -> list[str]:
        """The user's accounts."""
        return list(dict.fromkeys(row["Account"] for row in self.associations))

    def qualities_of(self, account: str | None) -> set[str]:
        """Return the QOS that the user may name with an account."""
        rows = [row for row in self.associations if row["Account"] == account]
        return {name for row in rows for name in row["QOS"].split(",") if name}

    def ways_into(self, partition: Partition) -> list[Access]:
        """List every account and QOS with which a job can run in a partition."""
        if not self.associations:
            return _ways_without_accounts(partition)

        ways = []
        for account in self.names:
            association = self._association(account, partition)
            if association is None or not self._admits_account(partition, account):
                continue
            for qos in association["QOS"].split(","):
                access = self._access(partition, association, qos)
                if _admits(partition, "Qos", [qos]) and access.limits.most(JOBS) > 0:
                    ways.append(access)
        return ways

    def _association(self, account: str, partition: Partition) -> Row | None:
        """Return an account's association for this very partition, or else the one for any."""
        rows = {row["Partition"].lower(): row for row in self.associations if row["Account"] == account}
        return rows.get(partition.name.lower()) or rows.get("")

    def _lineage(self, account: str) -> list[str]:
        """Return an account and those above it, the nearest first."""
        lineage = []
        while account and account not in lineage:
            lineage.append(account)
            account = self.account_rows.get(account, {}).get("ParentName", "")
        return lineage

    def _admits_account(self, partition: Partition, account: str) -> bool:
        """Tell whether a partition lets an account in."""
        return _admits(partition, "Accounts", self._lineage(account) if self.parents_admit else [account])

    def _access(self, partition: Partition, association: Row, qos: str) -> Access:
        """Combine all the limits on a job. The partition's QOS beats the job's, which beats the account."""
        job_qos = self.qualities.get(qos, {})
        partition_qos = self.qualities.get(partition.settings.get("QoS", "").lower(), {})
        flags = job_qos.get("Flags", "")
        weakest_first = [partition_qos, job_qos] if "OverPartQOS" in flags else [job_qos, partition_qos]

        limits = JobLimits.parse(association)
        fewest: dict[str, float] = {}
        for row in weakest_first:
            limits = limits.overridden_by(JobLimits.parse(row))
            fewest |= parse_resources(row.get("MinTRES", ""))

        # These hold beside the others, so they get names of their own.
        values = dict(limits.values)
        if "PartitionTimeLimit" not in flags:
            values["MaxTime", MINUTES] = partition.minutes
        for account in self._lineage(association["Account"]):
            shared = JobLimits.parse(self.account_rows.get(account, {}))
            for (setting, resource), amount in shared.values.items():
                values[f"{setting} of {account}", resource] = amount

        own_qualities = association["QOS"].split(",")
        default_qos = association["DefaultQOS"] or (own_qualities[0] if len(own_qualities) == 1 else "normal")
        preempted = {name for row in self.qualities.values() for name in row["Preempt"].split(",") if name}
        return Access(
            account=association["Account"],
            qos=qos or None,
            is_default_qos=qos == default_qos,
            limits=JobLimits(values),
            fewest_gpus=fewest.get("gres/gpu", 0),
            # Where a QOS decides on preemption, every partition shows the same mode.
            preemptible=qos in preempted if preempted else partition.preempts,
        )


def _admits(partition: Partition, what: str, names: Sequence[str]) -> bool:
    """Tell whether a partition takes any of some names, of its "Accounts" or "Qos"."""
    allowed = partition.listed(f"Allow{what}")
    if allowed is not None:
        return not allowed.isdisjoint(names)
    return (partition.listed(f"Deny{what}") or set()).isdisjoint(names)


def _ways_without_accounts(partition: Partition) -> list[Access]:
    """Return the one way into a partition that is left if the accounts are unknown: SLURM's defaults."""
    is_open = partition.listed("AllowAccounts") is None and partition.listed("AllowQos") is None
    limits = JobLimits({("MaxTime", MINUTES): partition.minutes})
    return [Access(None, None, True, limits, preemptible=partition.preempts, is_sure=is_open)]


def read_accounts(cluster: Cluster) -> Accounts:
    """Ask `sacctmgr` about this user. It raises `RunError` if the command is missing or refuses."""
    user = getpass.getuser()
    here = f"cluster={cluster.name}"
    associations = _table("assoc", [here, f"user={user}"], ASSOCIATION_COLUMNS)
    defaults = _table("assoc", [here, f"user={user}", "OnlyDefaults"], ["Account"])
    qualities = {row["Name"]: row for row in _table("qos", [], QOS_COLUMNS)}

    # Each round climbs one level. A site may hide these rows, and then the accounts' limits stay unknown.
    account_rows: dict[str, Row] = {}
    asked: set[str] = set()
    wanted = {row["Account"] for row in associations}
    while wanted:
        asked |= wanted
        filters = [here, f"account={','.join(sorted(wanted))}"]
        rows = _table("assoc", filters, ["Account", "User", "ParentName", "GrpTRES", "GrpJobs", "GrpSubmit"])
        account_rows |= {row["Account"]: row for row in rows if not row["User"]}
        wanted = {row["ParentName"] for row in account_rows.values()} - asked - {"", "root"}

    return Accounts(
        associations=associations,
        default=defaults[0]["Account"] if defaults else None,
        qualities=qualities,
        account_rows=account_rows,
        parents_admit=cluster.version >= PARENTS_ADMIT_SINCE,
    )


def _table(entity: str, filters: list[str], columns: list[str]) -> list[Row]:
    """Return the rows that `sacctmgr` shows of an entity."""
    command = ["sacctmgr", "--noheader", "--parsable2", "show", entity, *filters]
    output = slurm.run([*command, f"format={','.join(columns)}"])
    rows = [line.split("|") for line in output.splitlines()]
    return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)]
