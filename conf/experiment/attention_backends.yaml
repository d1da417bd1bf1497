# Every backend at full size on one GPU.
common:
  workload: attention
  dtype: bfloat16
  workload.batch_size: 4
  workload.heads: 16
  workload.seq_len: 4096
  workload.head_size: 128
  workload.calls: 10
grids:
  - workload.backend: [auto, flash, cudnn, efficient, math, flex]
    workload.mode: [fwd, bwd]
    workload.causal: [false, true]
