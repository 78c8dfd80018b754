"""Hints and declarations for other libraries. Importing this imports none of them."""
