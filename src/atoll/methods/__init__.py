"""Published methods that are not defaults. Each is imported only when an option switches it on."""
