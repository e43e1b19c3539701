"""Validating and serialising arguments."""
