#!/bin/bash
# Throw-away 3-node SLURM (Debian 12: slurm-wlm slurmdbd munge mariadb-server) in private net+mount+pid
# namespaces that hold only `lo`. Needs root. Usage: [D=dir] [ACCT=dbd|none] [TASKPLUGIN=task/affinity] up.sh
# SITE=FILE replaces the functions site_* below, which name the cluster's GPUs, partitions and accounts.
# Then: $D/in CMD (as root) or $D/as CMD (as the unprivileged user tester). Stop with down.sh.
set -euo pipefail
export D=${D:-${TMPDIR:-/tmp}/slurm-rig} ACCT=${ACCT:-dbd}
if [ "${1:-}" != inside ]; then
  [ -e "$D/ns.pid" ] && { echo "already up; run down.sh" >&2; exit 1; }
  [ -e "$D" ] && [ ! -e "$D/.scratch-slurm" ] && { echo "$D is not ours" >&2; exit 1; }
  rm -rf "$D"; mkdir -p "$D"/{etc,log,state,spool,dev,munge,db,home}; touch "$D/.scratch-slurm"
  # env -i: the daemons inherit nothing. The inner bash is pid 1: when it dies, every daemon and job dies.
  env -i PATH=/usr/sbin:/usr/bin D="$D" ACCT="$ACCT" TASKPLUGIN="${TASKPLUGIN:-}" SITE="${SITE:+$(realpath "$SITE")}" setsid unshare --net --mount --pid --fork --mount-proc --kill-child \
    bash "$(realpath "$0")" inside </dev/null >"$D/log/up.log" 2>&1 &
  echo $! >"$D/ns.pid"; P=$!
  for _ in $(seq 900); do [ -e "$D/ready" ] && break; kill -0 $P 2>/dev/null || break; sleep .1; done
  [ -e "$D/ready" ] || { tail "$D"/log/*.log; exit 1; }
  INIT=$(tr -d ' ' </proc/$P/task/$P/children)
  printf '#!/bin/sh\nexec nsenter -t %s -n -m -p --wdns="$PWD" env SLURM_CONF=%s/etc/slurm.conf "$@"\n' "$INIT" "$D" >"$D/in"
  printf '#!/bin/sh\nexec %s/in setpriv --reuid=2000 --regid=2000 --clear-groups env USER=tester HOME=%s/home "$@"\n' "$D" "$D" >"$D/as"
  chmod +x "$D/in" "$D/as"; "$D/in" sinfo -o '%P %D %t %G %N'; exit
fi
cd "$D"; export SLURM_CONF=$D/etc/slurm.conf
until_ok() { for _ in $(seq 400); do "$@" >/dev/null 2>&1 && return; sleep .1; done; echo "timeout: $*"; exit 1; }
ip link set lo up
ip addr add 127.0.0.2/8 dev lo   # getaddrinfo(AI_ADDRCONFIG) ignores 127.0.0.1
printf '127.0.0.1 localhost %s\n127.0.0.11 n1\n127.0.0.12 n2\n127.0.0.13 n3\n' "$(hostname)" >etc/hosts
echo 'nameserver 127.0.0.1' >etc/resolv.conf
{ cat /etc/passwd; echo "tester:x:2000:2000::$D/home:/bin/bash"; } >etc/passwd
{ cat /etc/group; echo 'tester:x:2000:'; } >etc/group; chown 2000:2000 home
for f in hosts resolv.conf passwd group; do mount --bind etc/$f /etc/$f; done
mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/munge     # private /run: munge's default socket path works
mungekey -c -k munge/key
munged -F -f --key-file=$D/munge/key --seed-file=$D/munge/seed --pid-file=$D/munge/pid 2>log/munge.log &
for n in 1 2 3; do for g in 0 1; do mknod dev/n$n-gpu$g c 1 3; done; done
CLUSTER=lab
site_gres() { cat <<E; }
NodeName=n1 Name=gpu Type=l40s File=$D/dev/n1-gpu[0-1] Flags=nvidia_gpu_env
NodeName=n2 Name=gpu Type=l40s File=$D/dev/n2-gpu[0-1] Flags=nvidia_gpu_env
NodeName=n3 Name=gpu Type=a100 File=$D/dev/n3-gpu[0-1]
E
site_nodes() { cat <<E; }
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.11 Port=17001 CPUs=64 RealMemory=2000000 Gres=gpu:l40s:2
NodeName=n2 NodeAddr=127.0.0.12 Port=17002 CPUs=64 RealMemory=2000000 Gres=gpu:l40s:2
NodeName=n3 NodeAddr=127.0.0.13 Port=17003 CPUs=64 RealMemory=2000000 Gres=gpu:a100:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=10 PreemptMode=OFF
E
site_accounts() { sacctmgr -i add account lab; sacctmgr -i add user root tester account=lab; }
site_limits() { :; } # The database knows of GPUs only once the controller is up.
[ -z "$SITE" ] || . "$SITE"
site_gres >etc/gres.conf
printf '#!/bin/sh\necho "$@" >>%s/log/mail\n' "$D" >etc/mail; chmod +x etc/mail   # Mail goes to a file.
cat >etc/slurm.conf <<E
ClusterName=$CLUSTER
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool/%n
SlurmctldPidFile=$D/ctld.pid
SlurmdPidFile=$D/%n.pid
SlurmctldLogFile=$D/log/ctld.log
SlurmdLogFile=$D/log/%n.log
MailProg=$D/etc/mail
ProctrackType=proctrack/linuxproc
TaskPlugin=${TASKPLUGIN:-task/none}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
AuthInfo=cred_expire=5
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
E
case $ACCT in
dbd)
  printf 'AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=localhost\nAccountingStorageEnforce=associations,qos\n' >>etc/slurm.conf
  printf 'DbdHost=localhost\nSlurmUser=root\nStorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\nStorageUser=root\nPidFile=%s/dbd.pid\nLogFile=%s/log/dbd.log\n' "$D" "$D" >etc/slurmdbd.conf
  chmod 600 etc/slurmdbd.conf
  mount -t tmpfs tmpfs db
  # At its start, MariaDB deletes the temporary tables in its tmpdir, which must not be another cluster's.
  mkdir /run/mariadb-tmp
  M="--no-defaults --user=root --datadir=$D/db --tmpdir=/run/mariadb-tmp --innodb-log-file-size=16M"
  mariadb-install-db $M --auth-root-authentication-method=normal --skip-test-db >log/db.log 2>&1
  mariadbd $M --bind-address=127.0.0.1 --socket=$D/db/sock >>log/db.log 2>&1 &
  until_ok mariadb-admin --no-defaults -S $D/db/sock ping
  slurmdbd -D 2>/dev/null &
  until_ok sacctmgr -n list cluster
  sacctmgr -i add cluster "$CLUSTER"; site_accounts ;;
esac
site_nodes >>etc/slurm.conf
slurmctld -D -c 2>/dev/null &
until_ok sh -c 'ss -ltn | grep -q :6817'
for n in n1 n2 n3; do mkdir spool/$n; unshare --uts sh -c "hostname $n; exec slurmd -D -N $n" 2>/dev/null & done
until_ok sh -c '[ "$(sinfo -h -a -N -n n1,n2,n3 -o %t | sort -u)" = idle ]'
site_limits
touch ready
while :; do sleep 3600 & wait $!; done
