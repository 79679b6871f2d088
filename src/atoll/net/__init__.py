"""Networking between islands: membership, collectives, file transfer, and the encrypted transport under them."""
