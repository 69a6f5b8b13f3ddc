"""Training on several ranks: FSDP, sharded weights, and signals."""
