"""Raster input: resolving paths, reading metadata, and decoding pixels."""
