"""Reads and writes models in the layout of Hugging Face. See docs/pretrained.md."""
