"""The root of the config's schema, stages, templates and import paths. Each part keeps its own keys."""
