"""Optimizers and learning rate schedules. `--optimizer NAME` selects the file of that name."""
