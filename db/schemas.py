"""The released schemas, and the table that names a database's."""

SCHEMAS = ("0001",)
"""Oldest first."""
SCHEMA = SCHEMAS[-1]
VERSION_TABLE = "tuner_schema"
