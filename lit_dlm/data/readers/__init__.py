"""From the name of a source to its rows."""
