"""What TensorFlow 1 and NumPy 1 had, and programs of their time still use."""
