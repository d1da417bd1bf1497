defaults:
  - /schema/workload@_here_: pipeline
