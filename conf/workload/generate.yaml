defaults:
  - /schema/workload@_here_: generate
