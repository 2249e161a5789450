"""The commands' log format. `LLM` leaves logging to the program that uses it."""

import logging


def show_logs() -> None:
    logger = logging.getLogger("latentserve")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
