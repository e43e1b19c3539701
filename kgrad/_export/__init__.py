"""Exporting, with a file for each format."""
