"""Merging of overlapping windows into one set of objects, or into one class map."""
