"""This package serves every workload: it sets up the device, times and compiles, and talks to the agent."""
