"""Derivatives over data."""
