"""The frozen dataclasses (records) that describe a run, and their file format. Standard library only."""
