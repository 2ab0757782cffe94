"""Worker processes: where they are, whether they answer, and who starts them. No TensorFlow."""
