"""The timer, the cost model, and measurements of memory and kernels."""
