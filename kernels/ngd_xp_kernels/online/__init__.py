"""Online learning: one step loop, with its feeds and its rules."""
