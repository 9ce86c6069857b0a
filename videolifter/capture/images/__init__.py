"""Image files: decoding, orientation and colour conversion."""
