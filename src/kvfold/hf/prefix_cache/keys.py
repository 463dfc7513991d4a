"""Describe a cache's settings for the key of a stored prefix, in the same way in every process and release.

The key is `Fingerprint.digest` of the call's media and these settings.
"""

import secrets
import weakref
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from ...compat.torch import tree_map_only
from ...layer import KVLayer
from ...policies import BUILT_IN, Policy
from ..model.inputs import digest_value

_policy_names = weakref.WeakKeyDictionary({kind: kind.__qualname__ for kind in BUILT_IN.values()})


def settings_of(layers: Sequence[KVLayer]) -> str:
    """Describe the settings that decide what a cache's layers hold. Every back end reads every other's codes."""
    # Layers usually share one policy, whose arrays are then hashed once.
    policies = {id(x.policy): x.policy for x in layers if x.policy}
    of_policy = {key: [_name_of(policy), _attributes_of(policy)] for key, policy in policies.items()}
    described = [
        [x.format, x.layout.geometry, x.layout.token_major, x.head_budgets, x.sparse, x.prefill]
        + (of_policy[id(x.policy)] if x.policy else [])
        for x in layers
    ]
    return repr(described)


def _name_of(policy: Policy) -> str:
    """Name a policy's class. A user's gets a random name in each process, since its score may have been edited."""
    return _policy_names.setdefault(type(policy), secrets.token_hex(16))


def _attributes_of(policy: Policy) -> object:
    """Describe a policy's attributes. `repr` would leave out a module's weights, and the middle of an array."""
    attributes = tree_map_only(nn.Module, lambda x: (repr(x), x.state_dict()), sorted(vars(policy).items()))
    return tree_map_only(Tensor, digest_value, tree_map_only(np.ndarray, np.ndarray.tolist, attributes))
