"""Reading the weights that other libraries have quantized, without those libraries."""
