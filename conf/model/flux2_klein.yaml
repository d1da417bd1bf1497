# FLUX.2-klein-4B: 3,875,544,576 parameters.
defaults:
  - flux2
  - _self_

name: flux2_klein
pipelines: [Flux2KleinPipeline]
pipeline:
  is_distilled: true
transformer:
  num_layers: 5
  num_single_layers: 20
  num_attention_heads: 24
  joint_attention_dim: 7680
  guidance_embeds: false
