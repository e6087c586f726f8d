"""Annotations from tables, GIS files, labeling tools and check files, in raster pixels.

`reader` is the entry point. `loading` parses files into `AnnotationSet`s with the parsers in
`formats`, and `assignment` converts those to the pixel coordinates of their rasters.
"""
