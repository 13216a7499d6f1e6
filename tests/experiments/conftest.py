import functools
import json

import pytest

from ngd_xp._cli import main


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    @functools.cache
    def run(name, quick):
        out = tmp_path_factory.mktemp(name) / "new"
        assert main(["reproduce", name, "--out", str(out), *["--quick"] * quick]) == 0
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        record = json.loads(
            (out / f"{name}.json").read_text(encoding="utf-8"), parse_constant=pytest.fail
        )
        assert record["quick"] == quick
        return record["summary"]

    return run
