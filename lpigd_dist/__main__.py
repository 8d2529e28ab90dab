"""`python -m lpigd_dist` is the `lpigd` command."""

from lpigd_dist.cli import main

if __name__ == "__main__":
    main()
