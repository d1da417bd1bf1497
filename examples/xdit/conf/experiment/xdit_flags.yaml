# xDiT's own layouts on 8 GPUs: shardsweep --config-dir examples/xdit/conf experiment=xdit_flags
common:
  workload: xdit
  n_gpus: 8
grids:
  - parallel: ulysses  # ring takes the rest
    degree: [8, 4, 2, 1]
  - parallel: ulysses
    parallel.cfg: 2
  - parallel: pipefusion
    parallel.cfg: 2
    parallel.num_patches: [4, 8]
    parallel.warmup_steps: [1, 2]
