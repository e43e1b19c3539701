"""The gradient checker and its report."""
