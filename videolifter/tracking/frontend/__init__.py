"""2D measurements: optical flow, SIFT features and their tracks."""
