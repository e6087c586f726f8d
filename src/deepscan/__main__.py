"""Entry point of `python -m deepscan` and `torchrun -m deepscan`."""

from deepscan.cli import run_program

if __name__ == "__main__":
    run_program()
