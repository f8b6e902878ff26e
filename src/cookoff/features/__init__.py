"""The feature matrices that families train on, derived from the encoded table."""
