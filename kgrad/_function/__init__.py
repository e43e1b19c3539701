"""A model as a function: what is selected of it, its target and its loss."""
