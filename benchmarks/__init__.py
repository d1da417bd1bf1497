"""Each script measures shardsweep beside a peer, in one run. docs/performance.md has the figures."""
