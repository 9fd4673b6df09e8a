"""Turns FX graphs and run-time events into records."""
