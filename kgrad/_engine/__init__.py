"""Data in, rows out: batches, compiled programs, memory and progress."""
