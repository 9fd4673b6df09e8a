"""The memory plan: read the two graphs as a problem, solve that, and rewrite them."""
