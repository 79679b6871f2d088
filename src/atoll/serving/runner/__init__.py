"""A stock model, or a part of one, over a paged cache."""
