# xDiT's PixArt benchmark script of July 2024: 56 points on 8 GPUs. docs/migrating.md maps its flags to these keys.
common:
  model: pixart
  dtype: float16
  workload.steps: 20
  workload.height: 1024
  n_gpus: 8
  repeats: 3
  timeout: 7200  # one H100 needs roughly 1000 s a generation at 8192 px
grids:
  - parallel: ulysses  # ring takes the rest
    degree: [8, 4, 2, 1]
  - parallel: tensor
  - parallel: patch
    parallel.sync_mode: [no_sync, corrected_async_gn, full_sync]
    parallel.warmup_steps: 2
  - parallel: pipefusion
    parallel.cfg: 2
    workload.height: [1024, 2048, 4096, 8192]
    parallel.num_patches: [4, 8, 16, 32]
    parallel.warmup_steps: [1, 2, 5]
