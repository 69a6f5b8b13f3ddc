"""On-policy data from traces: a model or a server answers every turn on the recorded history."""
