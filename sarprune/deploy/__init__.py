"""Export, bundles, timing and prediction."""
