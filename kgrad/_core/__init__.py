"""Tensors, masks, state and `Linearization`: what every other part builds on."""
