"""`python -m shardflow` is the `shardflow` command."""

from shardflow.cli.main import main

if __name__ == "__main__":
    main()
