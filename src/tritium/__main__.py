"""Makes `python -m tritium` the same as the command `tritium`."""

from tritium.cli.main import main

if __name__ == "__main__":
    main()
