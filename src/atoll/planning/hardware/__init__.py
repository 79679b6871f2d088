"""What `--hardware` names: a preset, a file, or what a probe has measured."""
