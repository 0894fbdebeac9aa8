"""Conversion between the state-dict keys of `Seq2SeqModel` and the tensor names in model files and checkpoints.

Checksums cover the stored names, so convert after verifying a file and before serializing one. Imports no torch.
"""

from collections.abc import Mapping

# Stored name -> attribute name, for the first component of a dotted key.
_ROOT_NAMES = {"output": "generator", "gist": "document_encoder", "length_shifts": "length_conditioning_weight"}
# Stored name -> attribute name, for the other components, by the stored name of the first.
_MEMBER_NAMES = {
    "embedding": {
        "pieces": "token_weight",
        "cases": "case_weight",
        "glued": "no_space_weight",
        "features": "feature_weight",
    },
    "encoder": {"ahead": "forward_layers", "back": "backward_layers", "state_weight": "recurrent_weight"},
    "decoder": {"queries": "query_weight"},
    "output": {
        "piece_weight": "vocab_weight",
        "piece_bias": "vocab_bias",
        "piece_cases": "token_case_bias",
        "glue_weight": "no_space_weight",
        "glue_bias": "no_space_bias",
        "piece_glue": "token_no_space_bias",
    },
    "gist": {"shifts": "conditioning_weight", "prior": "log_prior", "usual": "mean_vector"},
}

_STORED_ROOT_NAMES = {attribute: stored for stored, attribute in _ROOT_NAMES.items()}
_STORED_MEMBER_NAMES = {
    _ROOT_NAMES.get(module, module): {attribute: stored for stored, attribute in members.items()}
    for module, members in _MEMBER_NAMES.items()
}


def from_stored_names[Value](tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Renames stored "name" and "prefix/name" keys to state-dict keys. Keys of non-parameters are unchanged."""
    return {_rename_key(key, _ROOT_NAMES, _MEMBER_NAMES): tensor for key, tensor in tensors.items()}


def to_stored_names[Value](tensors: Mapping[str, Value]) -> dict[str, Value]:
    """The inverse of `from_stored_names`."""
    return {_rename_key(key, _STORED_ROOT_NAMES, _STORED_MEMBER_NAMES): tensor for key, tensor in tensors.items()}


def _rename_key(key: str, root_names: dict[str, str], member_names: dict[str, dict[str, str]]) -> str:
    prefix, separator, name = key.rpartition("/")
    root, *members = name.split(".")
    renamed_members = [member_names.get(root, {}).get(member, member) for member in members]
    return prefix + separator + ".".join([root_names.get(root, root), *renamed_members])
