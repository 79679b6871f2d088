"""`atoll probe`: tests machines and links before a run, and recommends settings."""
