"""Checkpoints: their file format, saving in the background, and the local and remote stores that keep them."""
