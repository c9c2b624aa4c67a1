"""`python -m prefect_reprise` is the `reprise` command."""

from prefect_reprise import main

if __name__ == "__main__":
    main()
