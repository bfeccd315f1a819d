"""Rows in; tables, verdicts, comparisons and charts out. Imports no torch."""
