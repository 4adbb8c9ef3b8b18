"""Where a finished model goes: a local folder, S3 or the Hub."""
