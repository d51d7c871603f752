"""`reference_values.json` holds what `derive_reference_values.py` finds without JAX."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
# A module that is None cannot be imported.
WITHOUT_JAX = (
    "import runpy, sys; sys.modules.update(jax=None, jaxscore=None); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


def leaves(value, path=""):
    if isinstance(value, dict):
        for name, part in value.items():
            yield from leaves(part, f"{path}/{name}")
    else:
        yield path, value


def expected_values(text):
    return dict(leaves({case["id"]: case["expected"] for case in json.loads(text)["cases"]}))


@pytest.mark.slow
def test_every_reference_value_is_derived_again():
    pytest.importorskip("sympy")
    command = [sys.executable, "-c", WITHOUT_JAX, HERE / "derive_reference_values.py"]
    derived = expected_values(subprocess.check_output(command))
    committed = expected_values((HERE / "reference_values.json").read_text())
    assert list(derived) == list(committed)
    for path, value in committed.items():
        if value is None or isinstance(value, str):
            assert derived[path] == value, path
        else:
            # This case takes differences of 10⁻⁶ from a sum in float64. The rest hold 15 digits.
            rtol = 1e-8 if path.startswith("/slopes_logistic/") else 1e-13
            np.testing.assert_allclose(derived[path], value, rtol, 1e-25, err_msg=path, strict=True)
