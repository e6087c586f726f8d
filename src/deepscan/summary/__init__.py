"""Tables of counts, densities and sizes by zone."""
