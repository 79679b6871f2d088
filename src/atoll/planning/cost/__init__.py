"""The time, memory and bytes of a step, in closed form."""
