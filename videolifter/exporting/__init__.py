"""Exports results. The package is not named `export`, which is the public function."""
