"""The stages and the run folder: the Python API."""
