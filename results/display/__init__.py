"""Tables and verdicts for people to read."""
