"""This package turns a row into the program or command that runs it elsewhere."""
