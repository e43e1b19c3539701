"""TensorFlow's graphs, rewritten in the operators that both ONNX and LiteRT have."""
