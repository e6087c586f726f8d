"""Prediction results: the frame, its metadata, reading it back, and the area that it covers."""
