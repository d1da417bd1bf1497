# Wan2.2-A14B's architecture at a size for CPU ranks: two of wan_mini's transformer.
defaults:
  - wan_mini
  - _self_

name: wan22_mini
pipeline:
  boundary_ratio: 0.875
guidance: 4.0
guidance_2: 3.0
