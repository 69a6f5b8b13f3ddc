"""What makes a large training step fast, or lets it fit."""
