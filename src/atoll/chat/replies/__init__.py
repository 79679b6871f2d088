"""Parses a model's reply into reasoning, content and tool calls. `format.ReplyFormat` is the entry point."""
