"""A block model in the layouts that other programs read."""
