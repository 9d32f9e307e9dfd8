"""Hides the values of `sensitive` fields from people.

The journal, tools and models still get the real values.

A `Mask` works in two passes. It first *learns* the value of every sensitive field that it can find
by name, in JSON (`json_fields`) or in text (`text_fields`). It then *hides* those fields, and the
learnt values wherever else they appear (`known_values`), however they are escaped (`escapes`).

Masking must never hide what an approver needs to see. A customer who writes `ssn: 9000` must not
turn the amount on an approval's card into stars.
"""

from handrail.core.masking.mask import Mask, masked_journal
from handrail.core.masking.values import MASKED, STARS

__all__ = ["MASKED", "STARS", "Mask", "masked_journal"]
