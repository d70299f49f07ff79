"""Schemas, parsers and encoders, which turn frames into numeric batches."""
