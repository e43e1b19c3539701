"""A model as a function: what is selected of it, its inputs, its inner layers and its loss."""
