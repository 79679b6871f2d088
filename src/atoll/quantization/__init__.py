"""Making quantized weights, and the files that hold them."""
