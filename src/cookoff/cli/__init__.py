"""The command line: it parses options, calls the library and prints.

`options` declares each command's options as a dataclass. `app` builds the commands from those,
and imports a command's module only when it runs.
"""
