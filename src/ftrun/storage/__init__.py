"""Files, local or on S3."""
