"""Your model on several ranks, held against the same model in one process."""

from everyrank.tools.verify.api import verify
from everyrank.tools.verify.report import Verification, VerificationFailed

__all__ = ["Verification", "VerificationFailed", "verify"]
