"""From flags to cases, and through worker processes to rows. Imports no torch."""
