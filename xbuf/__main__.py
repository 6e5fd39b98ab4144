"""`python -m xbuf`."""

from xbuf._cli.main import main

if __name__ == "__main__":
    main()
