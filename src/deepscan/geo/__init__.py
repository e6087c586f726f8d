"""Geometry without file I/O or models: detections, window grids, polygons and CRSs."""
