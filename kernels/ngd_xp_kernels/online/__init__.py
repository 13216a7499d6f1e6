"""Online learning: one step loop, and the feeds and rules that are bound to it."""
