# Ulysses, ring, both, and data on four ranks. At the default size it runs on a CPU.
common:
  workload: attention
grids:
  - parallel: all
    n_gpus: 4
    workload.mode: [fwd, bwd]
    workload.causal: [false, true]
