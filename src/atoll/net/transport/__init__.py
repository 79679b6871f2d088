"""The one connection layer of training, serving, RL and the probe: TLS, the token, framing and heartbeats."""
