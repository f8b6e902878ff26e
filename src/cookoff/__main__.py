"""`python -m cookoff`."""

from cookoff.cli.app import main

if __name__ == "__main__":
    main()
