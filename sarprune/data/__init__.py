"""Images, labels, splits and simulated scenes. Nothing here imports torch."""
