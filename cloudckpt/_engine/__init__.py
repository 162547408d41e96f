"""The one save and the one restore of a job, and validation across its ranks."""
