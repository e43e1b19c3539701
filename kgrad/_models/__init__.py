"""A Keras model seen as a function: its inputs, targets, inner layers and state."""
