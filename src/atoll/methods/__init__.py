"""Published methods that are not defaults, each in one file or folder.

A method plugs in through `configure(config, parts)` (see `training/parts.py`) or through `SYNC_METHODS` (see
`sync/presets.py`). Every module here is imported when a run starts, so importing one must be cheap.
"""
