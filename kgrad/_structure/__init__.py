"""Reading a model without running it: its layers, inputs, outputs and graph."""
