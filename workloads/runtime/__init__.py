"""What every workload runs on: the device, the timer, the tuned path and the link to the agent."""
