"""`atoll generate`: offline batch inference, with an output file that can be resumed."""
