"""Hydra configs of the command line, installed as `deepscan.conf`."""
