"""What is stored and how it is read back. docs/formats.md describes the files."""
