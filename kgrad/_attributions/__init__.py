"""Attributions and their results."""
