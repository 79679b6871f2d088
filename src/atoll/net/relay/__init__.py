"""`atoll relay`, through which machines meet that can accept no connections, and their side of it."""
