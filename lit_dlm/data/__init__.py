"""From a source string to batches and prompts. Import from the submodules."""
