# xdit_pixart for CPU ranks. The images are narrow, because 32 patches need 32 rows of tokens.
common:
  model: pixart_mini
  dtype: float32
  workload.steps: 6
  workload.height: 512
  workload.width: 32
  workload.decode: false
  warmup_runs: 0
  repeats: 1
  n_gpus: 8
grids:
  - parallel: ulysses  # ring takes the rest
    degree: [8, 4, 2, 1]
  - parallel: tensor
  - parallel: patch
    parallel.sync_mode: [no_sync, corrected_async_gn, full_sync]
    parallel.warmup_steps: 2
  - parallel: pipefusion
    parallel.cfg: 2
    workload.height: [512, 640, 768, 1024]
    parallel.num_patches: [4, 8, 16, 32]
    parallel.warmup_steps: [1, 2, 5]
