"""One module for each command of `meshipu`: its flags, and what it prints."""
