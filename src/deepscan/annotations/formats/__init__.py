"""One parser for each annotation file format. None of them opens a raster."""
