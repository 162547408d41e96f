"""The export, import, verification and diagnostic logic behind the command line."""
