"""Clean, split, tokenize and cache data, so that a GPU job skips preprocessing. Takes the flags of `winsum train`."""

import logging
from collections.abc import Sequence

from winsum.console import write_stdout
from winsum.data_tools.settings import DataSettings
from winsum.errors import InputError
from winsum.launch.arguments import parse_arguments
from winsum.settings import build_settings
from winsum.trainer.settings import GROUPS

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    values = parse_arguments("prepare", __doc__, GROUPS, argv)
    settings = build_settings(DataSettings, values)
    if values.get("teacher"):
        raise InputError(
            f"`winsum prepare` does not support --teacher {values['teacher']}; "
            "run `winsum label`, then pass its output as --teacher-labels"
        )
    from winsum.data_tools.corpus.cache import CorpusBuilder

    if values.get("init_from"):
        from winsum.modeling.serialization.weights import load_bundle

        parent_bundle = load_bundle(values["init_from"])
        builder = CorpusBuilder(settings, parent_bundle.tokenizer, parent_bundle.fields or None)
    else:
        builder = CorpusBuilder(settings)
    logger.info("%s", builder.describe_sources())
    corpus = builder.prepare_for_new_run()
    write_stdout(f"{corpus.describe_contents()}\nCached in {corpus.directory}")
