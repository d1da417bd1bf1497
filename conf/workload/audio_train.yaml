defaults:
  - /schema/workload@_here_: audio_train
