# A SITE for up.sh that shares no name with our presets, and has the oddities of real clusters.
CLUSTER=north.star
for n in 1 3; do for g in 2 3; do mknod dev/n$n-gpu$g c 1 3; done; done

site_gres() { cat <<E; }
NodeName=n1 Name=gpu Type=nvidia_h200 File=$D/dev/n1-gpu[0-3] Cores=0-47
NodeName=n1 Name=shard Count=16
NodeName=n2 Name=gpu File=$D/dev/n2-gpu[0-1]
NodeName=n3 Name=gpu Type=Quokka+9 File=$D/dev/n3-gpu[0-1]
NodeName=n3 Name=gpu Type=3g.40gb File=$D/dev/n3-gpu[2-3]
E

# The node `gone` has no daemon.
site_nodes() { cat <<E; }
GresTypes=gpu,shard
AccountingStorageTRES=gres/gpu
AccountingStorageEnforce=associations,limits,qos
NodeName=n1 NodeAddr=127.0.0.11 Port=17001 Sockets=2 CoresPerSocket=24 ThreadsPerCore=2 RealMemory=515000 MemSpecLimit=23000 Gres=gpu:nvidia_h200:4,shard:16
NodeName=n2 NodeAddr=127.0.0.12 Port=17002 CPUs=12 RealMemory=190000 Gres=gpu:2 Features=IB:HDR,GPU_SKU:A100_SXM4,GPU_MEM:80GB
NodeName=n3 NodeAddr=127.0.0.13 Port=17003 CPUs=32 RealMemory=256000 Gres=gpu:Quokka+9:2,gpu:3g.40gb:2
NodeName=gone NodeAddr=127.0.0.14 Port=17004 CPUs=8 RealMemory=64000 Gres=gpu:rtx3090:1 State=DOWN
PartitionName=debug Nodes=n[1-3] Default=YES MaxTime=15 PreemptMode=OFF
PartitionName=accel-long Nodes=n[1-2],gone MaxTime=3-12:00:00 QOS=two-gpus PreemptMode=OFF
PartitionName=2024 Nodes=n3 MaxTime=2:00:00 MaxMemPerCPU=4000 AllowAccounts=yes PreemptMode=OFF
PartitionName=scavenge Nodes=n[1-3] MaxTime=UNLIMITED PreemptMode=REQUEUE AllowQos=low
PartitionName=physics Nodes=n1 AllowAccounts=physics PreemptMode=OFF
PartitionName=staff Nodes=n1 AllowGroups=daemon DisableRootJobs=YES PreemptMode=OFF
PartitionName=secret Nodes=n1 Hidden=YES PreemptMode=OFF
PartitionName=mending Nodes=n1 State=DOWN PreemptMode=OFF
E

site_accounts() {
  sacctmgr -i add qos two-gpus
  sacctmgr -i add qos low MaxWall=1-00:00:00
  sacctmgr -i add account 0042,yes,physics
  sacctmgr -i add user root tester account=0042,yes DefaultAccount=0042 qos=normal,low DefaultQOS=normal
  sacctmgr -i modify user root set DefaultAccount=0042
}

site_limits() { sacctmgr -i modify qos two-gpus set MaxTRESPerJob=gres/gpu=2; }
