"""Builds asv's site so that it names the releases, flags a slow last commit and opens offline."""
