"""The KV cache: dense for scoring, and in pages for the engine."""
