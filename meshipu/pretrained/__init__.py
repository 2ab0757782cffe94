"""Reads models that other libraries have trained. See docs/pretrained.md."""
