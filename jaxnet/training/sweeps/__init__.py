"""`sweep`: many runs at once, in groups that each go through one `Trainer`."""
