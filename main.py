"""The command line, which the installed `lit-dlm` command runs too."""

from lit_dlm.cli import main

if __name__ == "__main__":
    main()
