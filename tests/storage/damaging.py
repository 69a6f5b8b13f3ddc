def zero_some(path, size=4096):
    """From the middle of a file, as a failing disk would."""
    content = bytearray(path.read_bytes())
    start = len(content) - len(content[len(content) // 2 :].lstrip(b"\0"))
    middle = slice(start, start + size)
    content[middle] = bytes(len(content[middle]))
    path.write_bytes(content)
