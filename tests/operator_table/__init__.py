"""Every op, layer, activation and loss of Keras, with its derivatives checked to order three."""
