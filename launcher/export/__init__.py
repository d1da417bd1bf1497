"""From a row to the program or command that runs it elsewhere. docs/deploying.md describes the result."""
