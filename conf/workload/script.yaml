defaults:
  - /schema/workload@_here_: script
