"""Models: the architecture registry, adapters for other libraries, loading and inference."""
