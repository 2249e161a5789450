"""`python -m latentserve`."""

from latentserve.cli.main import main

main()
