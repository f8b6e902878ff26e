"""A user's table, the kind of each of its columns, and their encoding as a float matrix."""
