"""Frozen records and the file format. Standard library only."""
