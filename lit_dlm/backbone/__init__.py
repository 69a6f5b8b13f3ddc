"""A transformers model behind one call. Private, like every package that `lit_dlm` does not export."""
