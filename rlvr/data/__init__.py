"""Files, hub data sets and generators become tasks."""
