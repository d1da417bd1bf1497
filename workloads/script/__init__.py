"""Any torchrun script, unchanged."""
