"""Nappai's named states: save, load and clear."""
