"""`python -m fsdp_trainer`, which is how both launchers start the program."""

from fsdp_trainer.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
