"""Splits a joint graph into forward and backward, and edits what is saved between them."""
