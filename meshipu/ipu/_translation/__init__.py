"""Translates traced IPU programs into local programs. Nothing here is public."""
