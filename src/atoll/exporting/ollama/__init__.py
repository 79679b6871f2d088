"""The Modelfile of an export, with a Go template that writes the prompts of the model's Jinja template."""
