"""The public functions, and the classes that add notebook display to records."""
