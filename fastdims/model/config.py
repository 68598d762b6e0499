"""The ids that every vocabulary starts with."""

from fastdims.settings import DIMSConfig as DIMSConfig

PAD, UNK, BOS, EOS = range(4)
