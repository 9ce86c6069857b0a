"""Video files: demuxing, decoding and colour conversion."""
