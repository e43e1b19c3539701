"""Reading a Keras graph: what a model is made of."""
