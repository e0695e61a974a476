"""`python -m lockstep`, which is also how `torchrun -m lockstep` starts each rank."""

from lockstep.apps.cli import main

if __name__ == "__main__":
    main()
