"""Reads FX graphs and Python objects: source lines, phases, streams and references."""
