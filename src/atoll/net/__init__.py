"""Who is in the run, and how tensors and files move between them."""
