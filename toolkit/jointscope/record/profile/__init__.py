"""Measures one warm step with torch's profiler, and gives each kernel and allocation its module and line."""
