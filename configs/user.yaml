# Your own settings. A user.yaml in ~/.config/rlvr/ beats this one, and stays out of git.
slurm:
  account: null
  qos: null
compute: null # a preset, such as killarney/l40s_1x, for commands that name none
