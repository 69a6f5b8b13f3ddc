def zero_some(path, size=4096):
    """From the middle of a file, as a failing disk would."""
    content = bytearray(path.read_bytes())
    middle = slice(len(content) // 2, len(content) // 2 + size)
    assert any(content[middle])
    content[middle] = bytes(len(content[middle]))
    path.write_bytes(content)
