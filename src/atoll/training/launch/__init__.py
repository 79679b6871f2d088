"""`--islands`: starts each of this machine's islands as a process."""
