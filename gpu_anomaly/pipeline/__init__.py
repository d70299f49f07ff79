"""The model (schema, scorer and calibration), and how it is fitted to a table."""
