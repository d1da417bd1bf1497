"""This package holds the folder's lock and shows progress while a sweep's jobs run."""
