"""kgrad's primitives on JAX."""
