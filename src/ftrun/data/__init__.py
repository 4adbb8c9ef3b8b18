"""Files -> examples -> tokens and labels -> cache."""
