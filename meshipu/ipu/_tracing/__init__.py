"""Traces IPU programs, and binds them to devices. Nothing here is public."""
