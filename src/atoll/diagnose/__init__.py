"""Who is slow or broken, and why: the recording, what follows from it, and tests of machines."""
