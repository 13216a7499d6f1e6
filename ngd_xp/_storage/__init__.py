"""Networks and training results in files. docs/files.md defines the format."""

from ._files import load, save

__all__ = ["load", "save"]
