"""The stages of a save between encoding and upload: snapshot, chunking and validation."""
