"""Operating-system services: files, locks, signals, processes and clusters. It imports no torch."""
