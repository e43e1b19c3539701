"""kgrad's primitives on TensorFlow, and its corrections to TensorFlow's gradients."""
