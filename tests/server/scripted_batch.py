"""`latentserve run-batch`, with the scripted core as its engine."""

import signal
from functools import partial

from latentserve.cli.main import main
from latentserve.server.batch import job

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    job.run_batch = partial(job.run_batch, worker="tests.server.scripted")
    main()
