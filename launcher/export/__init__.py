"""From a row to the program or command that runs it elsewhere. docs/export.md describes the result."""
