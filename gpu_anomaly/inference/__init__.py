"""Infer the roles, formats and sentinel values of a table's columns, once, during a fit."""
