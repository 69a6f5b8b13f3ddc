"""What a method's decoding step is built from: the stepper, CUDA graphs, and verification of drafts."""
