"""Flag files, one for each experiment."""
