# A layout as xDiT's flags. Run from the repository's root, or set workload.path.
defaults:
  - script
  - _self_

path: examples/xdit/pixart.py
vars:
  model: random
  size: 1024
args:
  - --model=${workload.vars.model}
  - --height=${workload.vars.size}
  - --width=${workload.vars.size}
  - --num_inference_steps=20
  - --guidance_scale=4.5
  - --ulysses_degree=${parallel.ulysses}
  - --ring_degree=${parallel.ring}
  - --pipefusion_parallel_degree=${parallel.pipefusion}
axis_args:
  cfg:
    - --use_cfg_parallel
  pipefusion:
    - --num_pipeline_patch=${parallel.num_patches}
    - --warmup_steps=${parallel.warmup_steps}
implied_axes: []  # xDiT takes no degree from WORLD_SIZE, so a layout with any other axis is skipped
patterns:
  latency_s: 'denoising took (\S+) s'
  peak_memory_bytes: 'a peak of (\d+) bytes'
