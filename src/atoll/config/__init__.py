"""Every option as typed data. Flags, TOML keys and Python arguments all come from these classes."""
