"""Make SAR ship detectors small and fast enough for Jetson boards."""
