"""What a run will need, found without loading any weights."""
