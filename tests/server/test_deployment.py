"""The Dockerfile and the Kubernetes example agree with the server."""

import json
import re

import yaml

from latentserve.cli.main import parse
from latentserve.cli.serve import server_settings
from tests.server.harness import ROOT


def test_the_example_pod(scripted):
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])
    documents = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}
    pod = documents["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = server_settings(parse([*entrypoint[1:], *container["args"]]))
    assert (settings.host, settings.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    pause = float(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + settings.shutdown_timeout < pod["terminationGracePeriodSeconds"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert scripted.http.get(container[probe]["httpGet"]["path"]).status_code == 200
