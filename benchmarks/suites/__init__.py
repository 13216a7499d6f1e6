"""The asv suites. They also run on older commits, so they use the public interface alone."""
