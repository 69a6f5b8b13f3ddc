"""One package per method: a loss, and a rule for one decoding step."""
