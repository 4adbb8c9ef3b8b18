"""Is this machine or allocation fit to train? Checks that try things, and a report that is safe to share."""
