"""Every option, as typed data. Flags, TOML keys, Python arguments, `--help` and the manual all come from here."""
