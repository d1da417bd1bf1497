# Four sampling presets. texts.csv has what each one wrote.
common:
  workload: generate
grids:
  - workload: {temperature: 0.3, top_k: 20, top_p: 0.8}  # conservative
  - workload: {temperature: 0.7, top_k: 50, top_p: 0.9}  # balanced
  - workload: {temperature: 1.0, top_k: 100, top_p: 0.95}  # creative
  - workload: {temperature: 0.8, top_k: 200, top_p: 0.9}  # high top-k
