"""`export`: whole weights, in the files that other tools read."""
