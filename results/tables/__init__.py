"""This package turns stored records into rows, CSV files and DataFrames, and checks each output."""
