"""From a file, a hub data set or a table to rows in one schema.

1. `sources` finds the data. `files` and `records` turn it into a `RawTable`.
2. `columns` decides which column plays which role.
3. `rows` takes the sample and parses it. `cells` reads single cells, `golds` and `choices` read the
   gold answers and options, and `exclusions` says why a row cannot be used.
"""
