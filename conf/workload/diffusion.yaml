defaults:
  - /schema/workload@_here_: diffusion
