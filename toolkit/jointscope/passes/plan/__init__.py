"""Memory planning for `peak=`: `collect` builds a problem, `solver` solves it, `apply` edits the graphs."""
