# Throughput and memory by global batch size. A size that does not fit is an `oom` row.
common:
  workload: audio_train
grids:
  - workload.batch_size: [64, 128, 256]
