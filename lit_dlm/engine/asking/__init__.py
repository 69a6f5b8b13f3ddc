"""Turning a prompt and its options into a request with a grammar, and reading its reply."""
