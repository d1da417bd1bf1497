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
facts:
  text_encoder_parameters: 8.2e+9
  takes_negative_prompt: false
  published: black-forest-labs/FLUX.2-klein-4B
  engines:
    xdit:
      - {loads: black-forest-labs/FLUX.2-klein-4B, axes: [pipefusion], text_tokens: 512}
      - {loads: black-forest-labs/FLUX.2-klein-9B, axes: [pipefusion], text_tokens: 512}
    sglang: null
    vllm-omni: null
