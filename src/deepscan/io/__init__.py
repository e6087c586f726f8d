"""File formats: vector files, CSV tables, class maps and sidecars, and image path resolution."""
