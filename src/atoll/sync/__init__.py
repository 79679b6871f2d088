"""When islands exchange what, and how they merge it."""
