"""Turn files, hub data sets and generators into tasks.

`splits.load_splits` is the way in. It reads each source with `sources.read_part`, which takes rows from
`rows.source_rows` and makes tasks of them with `formats`, `demonstrations` or `preferences`.
"""
