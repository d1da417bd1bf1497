"""The probe workload tests each node's software, devices and links before GPU hours are spent on them."""
