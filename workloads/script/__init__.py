"""Any program, unchanged: a script, a module or a command."""
