"""The limits' default values, apart from the options so that `--help` can show them without importing pydantic."""

MAX_BODY_BYTES = 32 << 20
MAX_REPLY_BYTES = 64 << 20
MAX_STORE_BYTES = 256 << 20
MAX_N = 128
MAX_IMAGES = 16
MAX_QUEUE = 1024
REQUEST_TIMEOUT = 3600.0
STALL_TIMEOUT = 120.0
DRAIN_TIMEOUT = 30.0
