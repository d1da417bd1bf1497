# Every strategy at full size. Ranks may share one GPU; NCCL is slow then, so the steps are few.
# With no warm-up, the measured latency includes compiling, and says nothing of the forecast's.
common: {model: pixart, warmup_runs: 0, repeats: 1, workload.steps: 5}
grids:
  - {parallel: [ulysses, ring, patch, pipefusion, cfg], degree: 2}
  - {parallel: tensor, degree: 2, workload.steps: 2}
  - {parallel: data, degree: 2, workload.batch_size: 2}
  - {parallel: pipefusion, degree: 4}
  - {parallel: ring, degree: 2, parallel.ulysses: 2, workload.steps: 2}
  - {parallel: ulysses, degree: 2, parallel.pipefusion: 2, parallel.cfg: 2}
