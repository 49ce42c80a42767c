import json
from dataclasses import asdict

from tests.support.recordings import recording
from worker.coordinators.oasst import MODEL_CONFIGS


def test_the_table_is_the_servers():
    recorded = json.loads(recording("oasst/model_configs.json").read_text())
    for fields in recorded.values():
        del fields["compat_hash"]
    assert {name: asdict(config) for name, config in MODEL_CONFIGS.items()} == recorded
