# The probe, with messages up to 256 MiB. Add n_gpus=N to measure the links between N ranks.
common:
  workload: probe
grids:
  - workload.message_bytes: [[1024, 16384, 262144, 4194304, 67108864, 268435456]]
