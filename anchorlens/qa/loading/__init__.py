"""From a file, a hub data set or a table to rows in one schema."""
