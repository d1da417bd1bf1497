name: faulty
target: tests.launcher.faulty.Faulty
axes: [ulysses, ring]
fault: none
rank: -1  # the one that goes wrong
tag: 0  # tells equal points apart
notes: null  # a folder, for a gate and for process ids
amount: 0
