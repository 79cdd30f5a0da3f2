"""A file for each task."""
