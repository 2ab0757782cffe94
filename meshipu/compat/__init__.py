"""Every private or removed TensorFlow name that meshipu needs."""
