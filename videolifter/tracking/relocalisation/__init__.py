"""Registers new frames in an existing scene."""
