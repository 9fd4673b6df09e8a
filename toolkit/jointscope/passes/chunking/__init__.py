"""Runs a model's head and its loss on chunks of rows, so that the logits never exist whole.

`heads` finds them in the joint graph and puts one op in their place. `unroll` expands it once it is planned.
"""
