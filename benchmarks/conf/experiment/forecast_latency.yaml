# Every layout of 2, 4 and 8 CPU ranks. Each rank needs a core of its own, and gloo's threads some more.
common: {device: cpu, workload.decode: false}
grids:
  - {parallel: all, n_gpus: [2, 4, 8]}
