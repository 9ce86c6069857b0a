"""A package, so that the shortened preset in conftest.py is scoped to these tests."""
