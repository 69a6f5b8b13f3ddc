"""Drafters as other programs store them."""
