"""Renders a run's records as text, HTML, Graphviz DOT and plots."""
