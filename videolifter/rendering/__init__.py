"""Renders a result to video or images."""
