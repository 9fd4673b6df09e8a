"""Turns records into findings, with a file for each topic."""
