"""What is read off rows: which compete, which wins, and how two sweeps differ."""
