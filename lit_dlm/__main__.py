"""`python -m lit_dlm`."""

from lit_dlm.cli import main

if __name__ == "__main__":
    main()
