"""This package reads and writes a sweep folder, and works out each point's state from its files."""
