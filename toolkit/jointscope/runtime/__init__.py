"""What runs behind `js.compile` and `js.graphed`."""
