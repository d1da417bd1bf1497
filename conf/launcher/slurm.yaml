defaults:
  - /schema/launcher@_here_: slurm
