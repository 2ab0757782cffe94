"""Wrappers that change how an optimizer gets its gradients."""
