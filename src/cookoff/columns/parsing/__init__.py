"""Parse columns of strings into numbers, dates, times and booleans, for files and frames alike.

1. `parser.parse_column` infers the kind of one column and returns a `ParseResult`, in which the
   decimal separator or the date order may still be ambiguous.
2. `resolver.FormatResolver` resolves it from the rest of the table, and returns a `ParseFormat`.
3. A model stores the `ParseFormat`, to parse later rows in the same way.

`numbers` and `dates` hold the grammars, and `fast_paths` the shortcuts for common formats.
`patterns` extracts numbers and dates from longer strings, and `codes` recognizes identifiers.
"""
