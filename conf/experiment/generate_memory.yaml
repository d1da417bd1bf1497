# Memory and speed by the length of the text.
common:
  workload: generate
grids:
  - workload.max_tokens: [50, 100, 200, 500]
