"""The channel space, and everything that is written against it. Nothing here knows a detector by name."""
