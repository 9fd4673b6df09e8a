"""Assigns CUDA streams to nodes, and inserts the waits between them."""
