# Every valid layout of `n_gpus` ranks. An axis that is given keeps its value.
preset: all
