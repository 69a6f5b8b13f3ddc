"""From config files, flags and a stored model to one set of settings."""
