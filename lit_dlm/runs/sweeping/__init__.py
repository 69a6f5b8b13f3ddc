"""Training and testing a grid of settings."""
