"""A scripted model behind the real anthropic SDK.

Nothing here imports the rest of Outlay, so the model's bill is an independent check on the ledger.
"""

from outlay.testing.model import ScriptedModel
from outlay.testing.script import Reply, Request, call

__all__ = ["Reply", "Request", "ScriptedModel", "call"]
