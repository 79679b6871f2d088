"""`--optimizer zo`: training by forward passes alone."""
