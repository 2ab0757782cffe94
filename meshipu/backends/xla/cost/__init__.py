"""What a program costs once XLA has compiled it. It needs no JAX."""
