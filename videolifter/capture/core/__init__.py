"""The frame types, limits and operations that every reader builds on."""
