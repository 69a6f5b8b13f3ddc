"""What training costs, from a model's config and a method's settings alone. `plan` and the logged MFU share it."""
