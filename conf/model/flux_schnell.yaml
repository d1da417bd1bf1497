# FLUX.1-schnell: 11,891,178,560 parameters.
defaults:
  - flux
  - _self_

name: flux_schnell
transformer:
  guidance_embeds: false
scheduler:
  shift: 1.0
  use_dynamic_shifting: false
facts:
  published: black-forest-labs/FLUX.1-schnell
