defaults:
  - /schema/launcher@_here_: local
