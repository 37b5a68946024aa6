"""The one training loop, and the tasks that it trains on."""
