"""From stored records to rows and CSV files, with each output checked."""
