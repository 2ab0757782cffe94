"""IPU programs under eager execution."""
