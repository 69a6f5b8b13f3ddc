"""What the diffusion methods have in common: blocks, the clean stream and noise."""
