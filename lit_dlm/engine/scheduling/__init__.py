"""Which requests run in a step, and which pages of the cache they hold."""
