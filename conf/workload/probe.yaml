defaults:
  - /schema/workload@_here_: probe
