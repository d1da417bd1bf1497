defaults:
  - /schema/workload@_here_: attention
