"""Networks, results and records in files. docs/reference/files.md defines the format."""

from ._files import load, save

__all__ = ["load", "save"]
