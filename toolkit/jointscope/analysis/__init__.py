"""Pure functions of a run's records: findings, races, timelines, diffs and graph folding."""
