"""How the Python package is built. It is not installed."""
