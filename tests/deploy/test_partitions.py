"""The KEDA recipe for a model with partitions, against the one without and against the program."""

import yaml

from tests.deploy.fleets import DEPLOY
from worker.queue.layout import Queue
from worker.queue.partitions import spread


def read(name):
    return list(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))


def test_keda_adds_up_the_jobs_of_every_partition():
    (plain, plain_login), (scaled, login) = read("autoscaling.yaml"), read("autoscaling-partitions.yaml")
    [only] = plain["spec"]["triggers"]
    triggers, modifiers = scaled["spec"]["triggers"], scaled["spec"]["advanced"]["scalingModifiers"]
    partitions = spread(Queue.of_key(only["metadata"]["listName"]), len(triggers))
    assert [it["metadata"]["listName"] for it in triggers] == [queue.prefix + "jobs" for queue in partitions]
    assert modifiers["formula"].split(" + ") == [it["name"] for it in triggers]
    assert modifiers["target"] == only["metadata"]["listLength"]
    assert (scaled["spec"]["scaleTargetRef"], login) == (plain["spec"]["scaleTargetRef"], plain_login)
