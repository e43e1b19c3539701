"""Gradients with respect to weights."""
