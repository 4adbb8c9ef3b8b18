"""Where a finished model goes: a local folder, S3 or the Hub."""

from ftrun.publishing.sending import check_destination, deliver, publish, read_manifest, verify

__all__ = ["check_destination", "deliver", "publish", "read_manifest", "verify"]
