"""A run from input to output directory: streaming, extending, resuming and metric scale."""
