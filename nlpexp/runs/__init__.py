"""The run directory: its files, and the migration of earlier formats."""
