"""Where a public, pretrained encoder comes from."""

from dformerpp.schema import Schema


class PretrainedEncoder(Schema):
    """A file on the Hugging Face hub. Weights that were trained on it name it, and do not hold a copy."""

    repository: str
    revision: str
    sha256: str
