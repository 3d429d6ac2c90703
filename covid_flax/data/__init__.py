"""The Example record, and the readers and writers of its file formats."""
