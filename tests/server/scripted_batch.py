"""`latentserve run-batch`, with the scripted core as its engine."""

from functools import partial

from latentserve.cli.main import main
from latentserve.server.batch import job

if __name__ == "__main__":
    job.run_batch = partial(job.run_batch, worker="tests.server.scripted")
    main()
