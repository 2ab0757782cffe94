"""The private names of TensorFlow that meshipu itself relies on."""
