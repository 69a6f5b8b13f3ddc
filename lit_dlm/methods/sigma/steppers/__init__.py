"""Decoding a Sigma model: block by block, or in a sliding window."""
