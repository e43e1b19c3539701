"""`minimize`, with a file for each method."""
