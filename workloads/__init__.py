"""What a rank runs. Each workload has a torch-free `spec` for the planner, and a class for the ranks."""
