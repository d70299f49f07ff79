"""Shared helpers: devices, input validation, files, locks and warnings."""
