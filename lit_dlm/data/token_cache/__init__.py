"""Tokenising a source once, into shards on disk."""
