"""Adapters for Ultralytics YOLO models: `.pt` checkpoints, `YOLO` objects and ONNX exports."""
