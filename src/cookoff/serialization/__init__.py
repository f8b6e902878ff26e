"""The file format of fitted objects."""
