"""`custom_gradient`, and the validation of what a rule returns."""
