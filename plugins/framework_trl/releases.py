"""The trainers rely on TRL's private attributes, which any release may change without an error to show for it."""

from importlib.metadata import PackageNotFoundError, version

TESTED = "1.20"


def require_tested_trl() -> None:
    remedy = f"pip install 'trl=={TESTED}.*'"
    try:
        installed = version("trl")
    except PackageNotFoundError:
        raise ImportError(f"framework_trl needs TRL: {remedy}") from None
    if not installed.startswith(f"{TESTED}."):
        raise ImportError(f"framework_trl was tested with TRL {TESTED}, and {installed} is installed: {remedy}")
