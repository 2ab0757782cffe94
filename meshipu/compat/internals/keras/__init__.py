"""The private names of Keras 2."""
