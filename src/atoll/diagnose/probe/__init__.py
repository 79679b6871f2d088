"""`atoll probe`: tests of machines and links before a run, and the settings that follow from them."""
