"""The data pipeline imports its large dependencies lazily."""

import sys

from tests.support.processes import run_command


def test_importing_sources_does_not_import_large_libraries():
    script = "import sys, winsum.data_tools.corpus.sources\n"
    script += "assert not {'torch', 'pyarrow', 'datasets', 'openpyxl'} & set(sys.modules)"
    run_command([sys.executable, "-c", script], preload=False)
