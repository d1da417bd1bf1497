# @package _global_
# Copy this to site/NAME.yaml in a folder of your own, and run with `--config-dir FOLDER site=NAME`.
# docs/slurm.md lists every key.
defaults:
  - override /launcher: slurm

launcher:
  partition: gpu
  account: my-project
  time: "2:00:00"
  gpus_per_node: 4
  gpu_request: gres
  gpu_type: h100
  cpus_per_rank: 8
  mem_per_cpu: 8G
  max_jobs: 8
  setup:
    - module load cuda
  sbatch:
    mail-type: FAIL
