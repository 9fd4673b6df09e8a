"""The FX passes behind `js.compile`: partitioning, saved-tensor hooks, memory planning and streams."""
