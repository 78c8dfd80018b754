"""The first rank takes requests, and the others follow."""
