"""A rank, its control folder, and the process group."""
