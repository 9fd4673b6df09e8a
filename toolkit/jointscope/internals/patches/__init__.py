"""Monkey patches of torch and Triton. `table.py` lists every target."""
