"""Records and replays a whole step as one CUDA graph, for `js.graphed`."""
