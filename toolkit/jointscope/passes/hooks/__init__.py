"""Inlines saved-tensor hooks, such as compression and offloading, into forward and backward."""
