"""The gradient checks behind `js.check`."""
