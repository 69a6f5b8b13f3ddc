"""Running MTEB's tasks and keeping their results. The encoder is in `mteb_encoder`."""
