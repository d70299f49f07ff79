"""The model file: the format registry, serialization and migrations."""
