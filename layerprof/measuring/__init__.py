"""Callables in, rows out: the one measuring path."""
