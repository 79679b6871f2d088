"""Federated training: sites take local steps on their own data, and a server optimizer applies their changes."""
