"""Turning data as users hold it into arrays: frames, sparse data, streams, text and images."""
