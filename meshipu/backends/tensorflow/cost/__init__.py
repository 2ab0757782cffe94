"""What the steps of a schedule cost on TensorFlow's executor."""
