"""What can be asked for: layers, variants, cases and settings. Imports no torch."""
