target: my_workloads.mlp.SplitMLP
axes: [tensor]
width: 1024
