"""kgrad's primitives on torch."""
