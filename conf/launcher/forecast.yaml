defaults:
  - /schema/launcher@_here_: forecast
