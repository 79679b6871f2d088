"""`--pool`: machines that serve one model together, each as a pipeline stage, and that may come and go."""
