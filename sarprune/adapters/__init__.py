"""Detectors that other libraries trained, as sarprune detectors. Each library is an optional extra."""
