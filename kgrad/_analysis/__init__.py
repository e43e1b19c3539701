"""Derivatives and attributions over whole data sets, with NumPy out."""
