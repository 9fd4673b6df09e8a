"""`js.compile(memory=...)`: one memory limit for the whole training step."""
