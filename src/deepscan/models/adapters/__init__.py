"""Adapters that run the models of other libraries: DeepForest, transformers, YOLO and torch."""
