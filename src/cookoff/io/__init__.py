"""Read and write table files.

`sources` opens a file. `delimited`, `excel` or `parquet` splits it into the untyped columns of a
`RawTable`, named by `header`. `rows` removes the rows that are not data, which `footer` helps to
find. `columns` passes each column to `cookoff.columns.parsing` and reports the invalid values.
`reading` joins these steps, and `writing` is the reverse.
"""
