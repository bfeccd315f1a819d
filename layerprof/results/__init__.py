"""A row of results, and the file that holds rows. Imports no torch."""
