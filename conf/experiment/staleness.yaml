# What stale keys and values cost in picture quality, on the trained mini model.
common:
  model: pixart_mini
  degree: 2
  repeats: 3
  parallel.warmup_steps: [1, 2, 4]
grids:
  - parallel: patch
    parallel.sync_mode: [full_sync, corrected_async_gn, no_sync]
  - parallel: pipefusion
    parallel.num_patches: 4
