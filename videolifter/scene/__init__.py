"""The data: sparse reconstruction, result and report."""
